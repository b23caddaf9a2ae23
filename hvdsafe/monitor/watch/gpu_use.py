"""Follows the rank's GPU through the NVML process. It makes no call that touches the GPU."""

from __future__ import annotations

import collections
import itertools
import json
import math
import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Callable, NamedTuple

import psutil

from hvdsafe.diagnosis import starvation
from hvdsafe.diagnosis.gpus import most_troubled
from hvdsafe.gpu import nvml_client
from hvdsafe.link.control import Control
from hvdsafe.model import messages
from hvdsafe.model.evidence import Context, GpuSample
from hvdsafe.model.messages import AskDevices, AskGpu, Devices, GpuSampled
from hvdsafe.model.signatures import Signature
from hvdsafe.model.state import NEVER, Device, Pace
from hvdsafe.monitor.assignment import CurrentAssignment
from hvdsafe.monitor.watch import procfs
from hvdsafe.util import debug, threads

SAMPLE_SECONDS = 1.0  # NVML's figures are about a span of up to this length
_WINDOW = 12  # samples; together they span warn_after
_LONGEST_PAUSE = 5.0
_CONNECTIONS = 3  # the NVML process may be just starting or ending
_PATIENCE = 0.5


class Training(NamedTuple):
    """What the GPU's figures are set against."""

    pace: Pace
    is_warm: bool
    input_share: float
    service_threads: tuple[int, ...]


def _working_cpu(process: psutil.Process, service_threads: tuple[int, ...]) -> float:
    services = [thread for thread in process.threads() if thread.id in service_threads]
    return sum(process.cpu_times()[:2]) - sum(thread.user_time + thread.system_time for thread in services)


class GpuUse:
    def __init__(
        self,
        pid: int,
        control: Control,
        assignment: CurrentAssignment,
        training: Callable[[], Training],
        clock: Callable[[], float],
    ) -> None:
        self.device = Device()
        self.worked_at = NEVER  # when its GPU was last seen to finish kernels
        self._pid, self._control, self._assignment = pid, control, assignment
        self._training, self._clock = training, clock
        self._launch = assignment().folder_name  # the monitors have not met yet, so it is named after the launch
        self._is_connected = False
        self._question: Future[Devices | None] | None = None
        self._devices: tuple[str, ...] = ()
        self._troubled = ""
        self._last_stall = NEVER
        self._latest: GpuSample | None = None
        self._is_over = False
        self._wanted, self._sampled = threading.Event(), threading.Event()
        self._window: collections.deque[tuple[int, starvation.Usage]] = collections.deque(maxlen=_WINDOW)
        self._measured: tuple[float, float] | None = None

    def run(self) -> None:
        self._await_devices()
        for _ in range(_CONNECTIONS):
            with debug.ignoring(OSError, ValueError):  # no NVML, or no room for another process
                self._follow(nvml_client.connect(self._launch, self._assignment().options.debug))
            time.sleep(_PATIENCE / 5)
        self._is_over = True
        self._sampled.set()

    def _await_devices(self) -> None:
        pauses = 1
        while True:
            was_woken = self._pause(pauses)
            with debug.ignoring(OSError):
                if Signature.GPU_LIBRARY.is_in(procfs.loaded_libraries(self._pid)):
                    pauses *= 1 if was_woken else 2  # the question runs code in the rank, so it becomes ever rarer
                    self._list_devices(patience=60)
            pauses = max(pauses, min(pauses + 1, _WINDOW))
            if self._devices:
                return
            self._sampled.set()

    def _list_devices(self, patience: float) -> None:
        # One question at a time: a rank that holds the GIL would let them pile up.
        self._question = self._question or self._control.ask(AskDevices(), Devices)
        if threads.finishes(self._question, patience):
            answer, self._question = self._question.result(), None
            self._devices = answer.pci_bus_ids if answer and answer.pci_bus_ids else self._devices

    def note_contexts(self, contexts: Sequence[Context]) -> None:
        """Notes the contexts as the probe has just found them."""
        troubled = most_troubled(contexts)
        self._devices = tuple(context.pci for context in contexts if context.pci) or self._devices
        self._troubled = troubled.pci if troubled else ""

    def _pause(self, times: int = 1) -> bool:
        """Returns whether `wake` has cut it short."""
        pause = max(0.1, min(self._assignment().options.warn_after / _WINDOW, _LONGEST_PAUSE))
        was_woken = self._wanted.wait(min(times * pause, threading.TIMEOUT_MAX))
        self._wanted.clear()
        return was_woken

    def _follow(self, connection: socket.socket) -> None:
        self._is_connected = True
        answers, warm_samples, next_listing = connection.makefile("rb"), 0, 1
        for samples in itertools.count(1):
            training = self._training()
            warm_samples += training.is_warm
            # Once, when all ranks are under way: looking at the other GPUs makes NVML initialise them.
            question = AskGpu(self._pid, self._devices, self._troubled, counts_idle_gpus=warm_samples == 3)
            connection.sendall(json.dumps(messages.pack(question)).encode() + b"\n")
            answer = messages.unpack(json.loads(answers.readline()))
            assert isinstance(answer, GpuSampled)
            self._latest = sample = answer.sample
            self.worked_at = self._clock() if sample.finishes_kernels else self.worked_at
            self._sampled.set()
            if answer.idle_gpus is not None:
                self.device = self.device._replace(gpu_idle_siblings=answer.idle_gpus)
            if not sample.one_of:  # no warning about a GPU that may be another rank's
                self.device = self.device._replace(
                    gpu=sample.uuid or sample.pci, gpu_use=sample.use, gpu_throttling=sample.throttling
                )
                with debug.ignoring(psutil.Error):
                    self._look_for_starvation(sample, training)
            if samples >= next_listing or self._question:  # a program may touch one GPU first, and train on another
                next_listing = 2 * samples
                self._list_devices(patience=0.05)
            self._pause()

    def _look_for_starvation(self, sample: GpuSample, training: Training) -> None:
        if self.device.gpu_advice or sample.use is None or math.isinf(self._assignment().options.warn_after):
            return
        now, cpu = self._clock(), _working_cpu(psutil.Process(self._pid), training.service_threads)
        before, self._measured = self._measured, (now, cpu)
        if before is None or not training.is_warm or now <= before[0]:
            return
        seconds = now - before[0]
        cores = (cpu - before[1]) / seconds
        usage = starvation.Usage(seconds, sample.use, cores, training.input_share, training.pace.wait_share)
        self._window.append((training.pace.step, usage))
        steps = {step for step, _ in self._window}
        # Steps must go on throughout: a rank that validates or waits is not starved.
        if len(self._window) == _WINDOW and len(steps) > _WINDOW // 2:
            memory = sample.memory_mib[0] if sample.memory_mib else 0
            advice = starvation.advice([usage for _, usage in self._window], memory)
            self.device = self.device._replace(gpu_advice=advice)

    def sample_in_stall(self, stalled_since: float) -> None:
        """Has the GPU sampled now. A rank with no known GPU is asked for one only once in each stall."""
        if self._is_connected or stalled_since != self._last_stall:
            self._last_stall = stalled_since
            self.wake()

    def wake(self) -> None:
        self._wanted.set()

    def fresh_sample(self, patience: float) -> tuple[GpuSample | None, bool]:
        """Returns the freshest to be had in time, and whether NVML has failed to answer."""
        is_patient = patience >= _PATIENCE
        if self._is_over or not (self._is_connected or is_patient):
            return self._latest, False
        self._sampled.clear()
        self.wake()
        has_answered = self._sampled.wait(patience)
        return self._latest, is_patient and self._is_connected and not has_answered
