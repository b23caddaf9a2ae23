"""Follows the rank's GPU through the NVML process. It makes no CUDA call that touches the GPU."""

from __future__ import annotations

import collections
import contextlib
import json
import math
import subprocess
import threading
import time
from typing import Any, Callable

import psutil

from hvdsafe import helpers, threads
from hvdsafe.diagnosis import starvation
from hvdsafe.monitor.observer import Observer
from hvdsafe.monitor.vitals import working_cpu
from hvdsafe.record.control import Control

_WINDOW = 12  # samples; together they span warn_after
_LONGEST_PAUSE = 5.0
_PATIENCE = 0.5


class GpuWatch:
    def __init__(self, observer: Observer, control: Control, clock: Callable[[], float]) -> None:
        self._observer, self._control, self._clock = observer, control, clock
        self._child: subprocess.Popen[bytes] | None = None
        self._latest: dict[str, Any] = {}
        self._is_over = False
        self._wanted, self._sampled = threading.Event(), threading.Event()
        self._window: collections.deque[tuple[int, starvation.Usage]] = collections.deque(maxlen=_WINDOW)
        self._measured: tuple[float, float] | None = None

    def run(self) -> None:
        pci_bus_ids: list[str] = []
        while not pci_bus_ids:
            self._pause()
            question = self._control.ask("devices")
            while not threads.finishes(question, 60):
                pass
            pci_bus_ids = question.result()
            if not pci_bus_ids:
                self._sampled.set()
        pid, pipe = str(self._observer.state.pid), subprocess.PIPE
        with contextlib.suppress(OSError, ValueError):  # no NVML, or no room for another process
            self._child = helpers.start(
                "hvdsafe.gpu.nvml", pid, *pci_bus_ids, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
            )
            self._follow(self._child)
        self._is_over = True
        self._sampled.set()

    def _pause(self) -> None:
        self._wanted.wait(max(0.1, min(self._observer.options.warn_after / _WINDOW, _LONGEST_PAUSE)))
        self._wanted.clear()

    def _follow(self, child: subprocess.Popen[bytes]) -> None:
        assert child.stdin and child.stdout
        warm_samples = 0
        while True:
            # Once, when all ranks are under way: looking at the other GPUs makes NVML initialise them.
            warm_samples += self._observer.is_warm
            child.stdin.write(b"siblings\n" if warm_samples == 3 else b"\n")
            child.stdin.flush()
            self._latest = sample = json.loads(child.stdout.readline())
            self._sampled.set()
            if "idle_siblings" in sample:
                self._observer.amend(gpu_idle_siblings=sample.pop("idle_siblings"))
            if "one_of" not in sample:  # no warning about a GPU that may be another rank's
                self._observer.amend(gpu=sample["uuid"] or sample["pci"], gpu_use=sample["use"])
                with contextlib.suppress(psutil.Error):
                    self._look_for_starvation(sample)
            self._pause()

    def _look_for_starvation(self, sample: dict[str, Any]) -> None:
        observer, state = self._observer, self._observer.state
        if state.gpu_advice or sample["use"] is None or math.isinf(observer.options.warn_after):
            return
        now, cpu = self._clock(), working_cpu(psutil.Process(state.pid), observer.plumbing)[0]
        before, self._measured = self._measured, (now, cpu)
        if before is None or not observer.is_warm or now <= before[0]:
            return
        seconds = now - before[0]
        usage = starvation.Usage(
            seconds, sample["use"], (cpu - before[1]) / seconds, observer.input_share, state.wait_share
        )
        self._window.append((state.step, usage))
        steps = {step for step, _ in self._window}
        # Steps must go on throughout: a rank that validates or waits is not starved.
        if len(self._window) == _WINDOW and len(steps) > _WINDOW // 2:
            memory = (sample["memory_mib"] or [0])[0]
            observer.amend(gpu_advice=starvation.advice([usage for _, usage in self._window], memory))

    def wake(self) -> None:
        self._wanted.set()

    def snapshot(self, patience: float) -> tuple[dict[str, Any], list[str]]:
        """The freshest sample to be had in time, and a note if NVML does not answer."""
        began = time.monotonic()
        if not self._is_over and (self._child or patience >= _PATIENCE):
            self._sampled.clear()
            self.wake()
            if not self._sampled.wait(patience) and self._child and time.monotonic() - began >= _PATIENCE:
                return self._latest, ["fresh GPU figures: NVML does not answer, which points to the driver"]
        return self._latest, []

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()
