"""Samples what a rank's threads and descendants do between a job's report and its end."""

from __future__ import annotations

import os
import threading
import time
from typing import Callable

import psutil

from hvdsafe.diagnosis.unfinished import LateWorker, UnfinishedWork
from hvdsafe.link.control import Control
from hvdsafe.model import saves
from hvdsafe.model.evidence import Evidence
from hvdsafe.model.messages import AskWaits, Waits
from hvdsafe.model.samples import Counters, Kind, PythonState
from hvdsafe.model.state import Phase
from hvdsafe.monitor.descendants import Descendants, name_of
from hvdsafe.monitor.watch import procfs, socket_counters
from hvdsafe.monitor.watch.socket_counters import Traffic
from hvdsafe.monitor.watch.watcher import Watcher
from hvdsafe.util import debug, threads
from hvdsafe.util.text import shorten

_PATIENCE = 0.3  # for the search for orphans, and for the rank's answer; the last results stand in


def _sockets_of(pid: int) -> set[int]:
    return procfs.socket_inodes(procfs.open_descriptors(pid).values())


class LastWork:
    def __init__(
        self, watcher: Watcher, control: Control, descendants: Descendants, clock: Callable[[], float], limit: float
    ) -> None:
        self._watcher, self._control, self._descendants, self._clock = watcher, control, descendants, clock
        self._work = UnfinishedWork(clock(), limit)
        self._lock = threading.Lock()
        self._counters: dict[int, Counters] | None = None
        self._traffic: dict[int, Traffic] | None = None
        self._processes: set[psutil.Process] = set()
        self._python: dict[int, PythonState] = {}
        self._looked_at = clock()

    def look(self) -> Evidence:
        with self._lock:
            self._watcher.look_soon()
            totals = [*self._threads(), *self._children()]
            before, self._counters = self._counters, {worker.id: worker.done for worker in totals}
            before = self._counters if before is None else before
            workers = [worker._replace(done=worker.done.since(before.get(worker.id, Counters()))) for worker in totals]
            with debug.ignoring(OSError):
                workers = self._with_sockets(workers)
            open_file = threads.run_within("files", _PATIENCE, self._open_file) or ""
            self._looked_at = self._clock()
            return Evidence(unfinished=self._work.judge(self._looked_at, self._watcher.state, workers, open_file))

    def _open_file(self) -> str:
        """Returns a file that may be a checkpoint, and that the rank has written to since its last progress."""
        stepped_on = time.time() - (time.monotonic() - self._watcher.tracker.stepped_at)
        for file in psutil.Process(self._watcher.state.pid).open_files():
            is_output = file.fd > 2 and file.mode in ("w", "w+", "r+") and not file.path.startswith("/dev/")
            may_be_a_save = is_output and saves.may_hold_state(file.path)
            if may_be_a_save and os.stat(file.path).st_mtime > stepped_on - saves.CLOCK_SLACK:
                return shorten(file.path, 200)
        return ""

    def _threads(self) -> list[LateWorker]:
        state, found = self._watcher.state, []
        numbers: set[int] = set()
        with debug.ignoring(OSError):
            numbers = set() if state.dead else set(map(int, os.listdir(f"/proc/{state.pid}/task")))
        numbers -= set(self._watcher.facts.service_threads)
        if numbers and state.phase is not Phase.FINALIZING:
            answer = self._control.ask_within(_PATIENCE, AskWaits((), tuple(numbers), False), Waits)
            self._python = self._python if answer is None else {thread.id: thread for thread in answer.threads}
        for number in numbers:
            with debug.ignoring(OSError):
                task, python = procfs.read_task(f"/proc/{state.pid}/task/{number}", False), self._python.get(number)
                kind = Kind.PYTHON if python or number == state.pid else Kind.NATIVE
                name = f"its thread {python.name if python else task.name}"
                waits_for_ranks = python is not None and python.waits_for_ranks
                found.append(LateWorker(number, kind, name, task.counters, task.waits_for_disk, waits_for_ranks))
        return found

    def _children(self) -> list[LateWorker]:
        def search() -> set[psutil.Process]:
            return self._descendants.family().union(*self._descendants.marked())

        self._processes |= threads.run_within("search", _PATIENCE, search) or set()
        found, own_group = [], self._watcher.process_group
        for process in sorted(self._processes, key=lambda process: process.pid):
            name = name_of(process) if process.is_running() else ""
            with debug.ignoring(OSError):
                if name:
                    task = procfs.read_task(f"/proc/{process.pid}", with_children=True)
                    worker = LateWorker(process.pid, Kind.CHILD, f"its {name}", task.counters, task.waits_for_disk)
                    found.append(worker._replace(is_detached=os.getpgid(process.pid) != own_group))
        return found

    def _with_sockets(self, workers: list[LateWorker]) -> list[LateWorker]:
        # The kernel counts by the socket, so the rank's bytes go to each of its Python threads that has run.
        before, now, state = self._traffic, socket_counters.traffic_by_inode(), self._watcher.state
        self._traffic, own = now, set() if state.dead else _sockets_of(state.pid)
        is_training = state.pace.synced_at >= self._looked_at  # then its bytes are gradients

        def with_sockets(worker: LateWorker) -> LateWorker:
            inodes = own if worker.kind is Kind.PYTHON and worker.done.cpu and not is_training else set()
            inodes = _sockets_of(worker.id) - own if worker.kind is Kind.CHILD else inodes
            data = [now[inode].since((before or now).get(inode, Traffic())) for inode in inodes & now.keys()]
            sent, received = sum(moved.sent for moved in data), sum(moved.received for moved in data)
            return worker._replace(done=worker.done._replace(sent=sent, received=received))

        return list(map(with_sockets, workers))
