"""Takes a rank's stacks: from its own thread, by signal if that cannot get the GIL, and through ptrace."""

from __future__ import annotations

import collections
import json
import os
import re
import subprocess
import threading
import time
from collections.abc import Iterable, Sequence
from typing import TypeVar

from hvdsafe.link.control import Control
from hvdsafe.model.evidence import (
    MOST_THREADS,
    OWN_THREAD_NAME,
    Evidence,
    NativeThread,
    PythonFrame,
    PythonThread,
    TracedThread,
)
from hvdsafe.model.facts import Facts
from hvdsafe.model.messages import AskStacks, Ping, Stacks
from hvdsafe.model.state import Held
from hvdsafe.monitor.collect.stray_stop import StrayStop
from hvdsafe.monitor.watch.process import RankProcess
from hvdsafe.record.layout import DUMP_ALL_SIGNAL, DUMP_ONE_SIGNAL
from hvdsafe.util import codec, spawn, threads

NATIVE_LIMIT = 8.0
_GIL_WAIT = 0.5
_LOOK_PERIOD = 0.01  # arbitrary, but far shorter than pystack stays attached
_MAX_FRAMES = 80
_DUMP_THREAD = re.compile(r"(Current thread|Thread|Stack) (?:0x([0-9a-f]+))?.*\(most recent call first\)")
_DUMP_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_PTRACE_REMEDY = "allow ptrace (docker run --cap-add SYS_PTRACE; kernel.yama.ptrace_scope of 0 or 1)"

Thread = TypeVar("Thread", PythonThread, NativeThread)


def merge(found: Iterable[Thread]) -> tuple[Thread, ...]:
    """Returns one entry for the threads with the same frames, the main thread first, and within bounds."""
    alike: dict[object, list[Thread]] = collections.defaultdict(list)
    for thread in sorted(found, key=lambda thread: (not thread.main, thread.frames)):
        if thread.frames:
            alike[thread.main, thread.frames].append(thread)
    merged = []
    for same in list(alike.values())[:MOST_THREADS]:
        first, frames = same[0], same[0].frames
        if len(frames) > _MAX_FRAMES:
            frames = frames[:20] + frames[20 - _MAX_FRAMES :]
        merged.append(type(first)(first.name, first.main, len(same), frames))
    return tuple(merged)


def parse_dump(text: str, main_ident: int | None) -> tuple[PythonThread, ...]:
    """Reads what faulthandler wrote. Without `main_ident`, the thread that took the signal counts as the main one."""
    found: list[tuple[bool, list[PythonFrame]]] = []
    for line in text.splitlines():
        heading, frame = _DUMP_THREAD.match(line), _DUMP_FRAME.match(line)
        if heading:
            is_main = heading[1] != "Thread" if main_ident is None else int(heading[2] or "0", 16) == main_ident
            found.append((is_main, []))
        elif found and frame:
            found[-1][1].insert(0, PythonFrame(frame[1], int(frame[2]), frame[3]))
    return merge(PythonThread("(unnamed)", main, 1, tuple(frames)) for main, frames in found if not _is_ours(frames))


def _is_ours(frames: Sequence[PythonFrame]) -> bool:
    return any(frame.file.endswith("hvdsafe/util/threads.py") and frame.function == "run" for frame in frames)


def _output_of(pystack: subprocess.Popen[bytes], stray_stop: StrayStop) -> tuple[bytes, bytes]:
    deadline, reading = time.monotonic() + NATIVE_LIMIT, threads.start("pystack", pystack.communicate)
    while time.monotonic() < deadline:
        stray_stop.look()
        if threads.finishes(reading, _LOOK_PERIOD):
            return reading.result()
    pystack.kill()
    threads.finishes(reading, 0.5)
    raise ChildProcessError(f"pystack did not finish in {NATIVE_LIMIT:g}s")


class StackTaker:
    def __init__(self, process: RankProcess, control: Control, dump: int) -> None:
        self._process, self._control, self._dump = process, control, dump
        self._lock = threading.Lock()
        self.is_tracing = False

    def _can_run(self) -> bool:
        sighting = self._process.look()
        return not sighting.is_dead and sighting.held is not Held.STOPPED

    def ask(self, patience: float) -> tuple[PythonThread, ...]:
        """Asks the rank for its stacks. That is harmless, and empty if the rank cannot answer."""
        answer = self._control.ask_within(patience, AskStacks(), Stacks) if self._can_run() else None
        return merge(answer.threads) if answer else ()

    def all_by_signal(self, facts: Facts) -> tuple[PythonThread, ...]:
        """Takes all Python stacks.

        It can crash a process whose threads are running, so it is for a rank whose GIL is held.
        """
        # Aimed at our own thread, so that it interrupts no system call of the user's.
        return parse_dump(self._dump_on(DUMP_ALL_SIGNAL, facts.responder_thread), facts.main_ident)

    def main_by_signal(self) -> tuple[PythonThread, ...]:
        """Takes the main thread's stack.

        `all_by_signal` leaves the main thread out beyond 100 threads. This interrupts its system call.
        """
        return parse_dump(self._dump_on(DUMP_ONE_SIGNAL, self._process.pid), None)

    def _dump_on(self, number: int, thread: int | None) -> str:
        if not self._can_run() or not self._process.catches(number):
            return ""
        with self._lock:
            start = size = os.fstat(self._dump).st_size
            self._process.send(number, thread)
            for _ in range(25):
                time.sleep(0.02)
                before, size = size, os.fstat(self._dump).st_size
                if start < size == before:
                    break
            return os.pread(self._dump, size - start, start).decode(errors="replace")

    def by_ptrace(self, facts: Facts) -> Evidence:
        """Returns native stacks, and the Python stacks too, for a rank that could not give them itself."""
        try:
            traced = self.trace()
        except ChildProcessError as error:
            return Evidence(missing=(f"native stacks: {error}",))
        ours = [thread for thread in traced if thread.id in facts.own_threads or _is_ours(thread.python)]
        users, pid = [thread for thread in traced if thread not in ours], self._process.pid
        # Ours may hold the GIL for a moment in any rank, so it is to blame only if it then fails to answer.
        holders = [thread for thread in ours if thread.holds_the_gil]
        if holders and (not self._can_run() or self._control.ask_within(_GIL_WAIT, Ping(), Ping)):
            holders = []
        return Evidence(
            python=merge(PythonThread(thread.name, thread.id == pid, 1, thread.python) for thread in users),
            native=merge(NativeThread(thread.name, thread.id == pid, 1, thread.native) for thread in users + holders),
            own_thread=PythonThread(OWN_THREAD_NAME, False, 1, holders[0].python) if holders else None,
        )

    def trace(self) -> tuple[TracedThread, ...]:
        """Pauses the rank for about a second. Raises ChildProcessError."""
        with self._lock:
            stray_stop, self.is_tracing = StrayStop(self._process), True
            try:
                return self._run_pystack(stray_stop)
            finally:
                stray_stop.undo()
                self.is_tracing = False

    def _run_pystack(self, stray_stop: StrayStop) -> tuple[TracedThread, ...]:
        pipe = subprocess.PIPE
        child = spawn.start("hvdsafe.monitor.collect.native", str(self._process.pid), stdout=pipe, stderr=pipe)
        output, errors = _output_of(child, stray_stop)
        if child.returncode == 0:
            return tuple(codec.decode(TracedThread, thread) for thread in json.loads(output))
        if child.returncode == os.EX_NOPERM:
            raise ChildProcessError(f"ptrace is forbidden here; to get them, {_PTRACE_REMEDY}")
        lines = errors.decode(errors="replace").strip().splitlines()
        raise ChildProcessError(lines[-1][:200] if lines else "pystack crashed")
