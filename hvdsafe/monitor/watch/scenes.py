"""Joins the kernel's counters and the rank's word on its Python threads into the scenes of one stall."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Callable, NamedTuple

from hvdsafe.link.control import Control
from hvdsafe.model.messages import AskWaits, PythonWorker, Waits
from hvdsafe.model.workers import Kind, Scene, Sleep, Trail, Use, Worker
from hvdsafe.monitor.watch import procfs
from hvdsafe.monitor.watch.census import Census
from hvdsafe.monitor.watch.process import RankProcess
from hvdsafe.record import layout
from hvdsafe.util import debug, threads

_PATIENCE = 0.2
_REPLY_LOST = 30.0


class Stall(NamedTuple):
    """What the flight record says of a rank that makes no progress, and is in no wait that hvdsafe knows."""

    since: float  # on the monitor's clock
    stepped_at: float  # when the rank last finished anything, on the kernel's monotonic clock
    longest_pause: float  # between two looks
    training_threads: tuple[int, ...]
    service_threads: tuple[int, ...]
    traits: int  # of the training thread's activity
    has_python: bool  # the interpreter is still there to ask


class Senses(NamedTuple):
    process: RankProcess
    control: Control
    count_signals: Callable[[], int]  # both since the monitor began
    count_shuffle_reports: Callable[[], int]


class Scenes:
    def __init__(self, senses: Senses, stall: Stall, clock: Callable[[], float]) -> None:
        self._senses, self._clock = senses, clock
        self._census = Census(senses.process.pid, stall.stepped_at, senses.count_signals)
        self._looked_at, self._shuffle_reports = clock(), senses.count_shuffle_reports()
        self._python: dict[int, PythonWorker] = {}  # each thread that has been seen in Python code during this stall
        self._trail, self._responder_error = Trail(), ""
        self._question: Future[Waits | None] | None = None
        self._asked_at = self._looked_at
        self._excess: Mapping[int, Use] = {}

    def carry_over(self, excess: Mapping[int, Use]) -> None:
        self._excess = excess

    def look(self, stall: Stall, was_traced: bool) -> Scene:
        before, self._looked_at = self._looked_at, self._clock()
        seconds = max(self._looked_at - before, 0.01)
        try:
            scene = self._look(stall, seconds)
        except Exception as error:  # noqa: BLE001 - whatever fails here, it must not be taken for a hang
            debug.ignored(error)
            scene = Scene(seconds, failed_sensor=f"its threads and children cannot be measured: {error!r}")
        if self._senses.process.look().is_exiting:  # its files in /proc go before it does
            scene = scene._replace(failed_sensor="")
        return scene._replace(signals=scene.signals + was_traced)  # a tracer wakes every thread, as a signal does

    def _look(self, stall: Stall, seconds: float) -> Scene:
        reports, self._shuffle_reports = self._shuffle_reports, self._senses.count_shuffle_reports()
        count, training = self._census.count(seconds, set(stall.service_threads)), set(stall.training_threads)
        # Most threads sleep throughout, and need no further thought.
        active = [
            found
            for found in count.workers
            if found.done_in_stall.runnable or found.is_new or found.kind is Kind.CHILD or found.id in training
        ]
        awaited_before = set(self._trail.awaited)
        moved = self._ask_python(stall, active) if stall.has_python else set()
        workers = tuple(self._complete(found, found.id in training, found.id in moved) for found in active)
        awaited = training.union(self._trail.awaited)
        return Scene(
            seconds,
            workers,
            self._trail,
            awaits_another=bool(awaited_before) and not awaited_before.issuperset(self._trail.awaited),
            in_framework=bool(stall.traits & layout.NATIVE),
            reads_input=bool(stall.traits & layout.READS_INPUT),
            is_first_run=bool(stall.traits & layout.FIRST_RUN),
            signals=count.signals,
            shuffle_buffer_grew=self._shuffle_reports > reports,
            failed_sensor=self._failed_sensor(workers, awaited, count.without_io, count.socket_error),
        )

    def _ask_python(self, stall: Stall, active: list[Worker]) -> set[int]:
        """Returns the threads that have got on in Python code. Without an answer, the last one stands."""
        # One question at a time: a rank that holds the GIL would let them pile up.
        if self._question is None or self._clock() - self._asked_at > _REPLY_LOST:
            numbers = tuple(found.id for found in active if found.kind is not Kind.CHILD)
            question = AskWaits(stall.training_threads, numbers, bool(stall.traits & layout.NATIVE))
            self._question, self._asked_at = self._senses.control.ask(question, Waits), self._clock()
        if not threads.finishes(self._question, _PATIENCE):
            # Some thread holds the GIL in native code.
            self._trail = self._trail._replace(ends_in_python=False, is_changing=False)
            return set()
        answer, self._question = self._question.result(), None
        if answer is None:
            return set()
        self._trail, self._responder_error = answer.trail, answer.error
        self._python.update({python.id: python for python in answer.threads})
        return {python.id for python in answer.threads if python.has_moved}

    def _complete(self, worker: Worker, is_training: bool, ran_python: bool) -> Worker:
        worker = worker._replace(is_training=is_training, excess=self._excess.get(worker.id, Use()))
        python = self._python.get(worker.id)
        if python is None:
            return worker._replace(kind=Kind.PYTHON) if is_training else worker
        return worker._replace(
            kind=Kind.PYTHON,
            name=python.name,
            is_daemon=python.is_daemon,
            ran_python=ran_python,
            waits_for_ranks=python.waits_for_ranks,
        )

    def _failed_sensor(
        self, workers: tuple[Worker, ...], awaited: set[int], without_io: set[int], socket_error: str
    ) -> str:
        """Only one that might have had something to say of the awaited work."""
        if self._responder_error:
            return f"its Python threads cannot be looked at: {self._responder_error}"
        if awaited & without_io or not procfs.read_io(f"/proc/{self._senses.process.pid}"):
            return "/proc/PID/io cannot be read"
        sleeps = {worker.sleep for worker in workers if worker.id in awaited}
        if socket_error and sleeps & {Sleep.SOCKET, Sleep.POLL, Sleep.UNKNOWN}:
            return f"the bytes of sockets cannot be counted: {socket_error}"
        return ""
