"""Takes the samples of one stall: the kernel's counters and, once a limit is near, whom the rank says it waits for."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Callable, NamedTuple

from hvdsafe.link.control import Control
from hvdsafe.model.messages import AskWaits, Waits
from hvdsafe.model.samples import Awaited, Kind, PythonState, Sample, Worker
from hvdsafe.monitor.watch.process import RankProcess
from hvdsafe.monitor.watch.worker_counters import WorkerCounters
from hvdsafe.record import layout
from hvdsafe.util import debug, threads

_PATIENCE = 0.2  # for the rank's answer
_ANSWER_LOST = 30.0


class Stall(NamedTuple):
    """What the flight record says of a rank that makes no progress, and is in no wait that hvdsafe knows."""

    since: float  # on the monitor's clock
    may_ask_from: float  # until then, the rank is left alone
    stepped_at: float  # when the rank last finished anything, on the kernel's monotonic clock
    longest_pause: float  # between two samples
    training_threads: tuple[int, ...]
    ignored: tuple[int, ...]  # threads and children whose work is not the rank's
    traits: int  # of the training thread's activity
    has_python: bool  # the interpreter is still there to ask


class SamplerInputs(NamedTuple):
    process: RankProcess
    control: Control
    count_signals: Callable[[], int]  # both since the monitor began
    count_shuffle_reports: Callable[[], int]


class Sampler:
    def __init__(self, sources: SamplerInputs, stall: Stall, clock: Callable[[], float]) -> None:
        self._sources, self._clock = sources, clock
        self._counters = WorkerCounters(sources.process.pid, stall.stepped_at)
        self._sampled_at = self._asked_at = clock()
        self._shuffle_reports, self._signals = sources.count_shuffle_reports(), sources.count_signals()
        self._python: dict[int, PythonState] = {}  # each thread that has been seen in Python code during this stall
        self._awaited, self._error = Awaited(), ""
        self._question: Future[Waits | None] | None = None

    def take(self, stall: Stall, may_ask: bool, was_traced: bool) -> Sample:
        before, self._sampled_at = self._sampled_at, self._clock()
        seconds = max(self._sampled_at - before, 0.01)
        try:
            sample = self._take(stall, seconds, may_ask)
        except Exception as error:  # noqa: BLE001 - whatever fails here, it must not be taken for a hang
            debug.ignored(error)
            sample = Sample(seconds, error=f"its threads and children cannot be measured: {error!r}")
        if self._sources.process.look().is_exiting:  # its files in /proc go before it does
            sample = sample._replace(missing=(), error="")
        return sample._replace(was_interrupted=sample.was_interrupted or was_traced)

    def _take(self, stall: Stall, seconds: float, may_ask: bool) -> Sample:
        reports, self._shuffle_reports = self._shuffle_reports, self._sources.count_shuffle_reports()
        training, signals = set(stall.training_threads), self._sources.count_signals()
        awaited_before = set(self._awaited.ids)
        count = self._counters.count(seconds, set(stall.ignored), training | awaited_before, may_ask)
        was_interrupted = self._sources.count_signals() > self._signals
        if count.is_main_thread_asleep:  # or else a handler may still be running
            self._signals = signals
        # Most threads sleep throughout, and need no further thought.
        active = [
            found
            for found in count.workers
            if found.done_in_stall.runnable or found.is_new or found.kind is not Kind.NATIVE or found.id in training
        ]
        self._python = {number: python._replace(has_moved=False) for number, python in self._python.items()}
        if may_ask and stall.has_python:
            self._ask_python(stall, active)
        return Sample(
            seconds,
            tuple(self._with_python(found, found.id in training) for found in active),
            self._awaited,
            awaits_another=bool(awaited_before) and not awaited_before.issuperset(self._awaited.ids),
            awaits_remote=count.awaits_remote,
            in_framework=bool(stall.traits & layout.NATIVE),
            reads_input=bool(stall.traits & layout.READS_INPUT),
            is_first_run=bool(stall.traits & layout.FIRST_RUN),
            was_interrupted=was_interrupted,
            shuffle_buffer_grew=self._shuffle_reports > reports,
            missing=count.missing,
            error=self._error and f"its Python threads cannot be looked at: {self._error}",
        )

    def _ask_python(self, stall: Stall, active: list[Worker]) -> None:
        # Without an answer, the last one stands.
        # One question at a time: a rank that holds the GIL would let them pile up.
        if self._question is None or self._clock() - self._asked_at > _ANSWER_LOST:
            numbers = tuple(found.id for found in active if found.kind is Kind.NATIVE)
            question = AskWaits(stall.training_threads, numbers, bool(stall.traits & layout.NATIVE))
            self._question, self._asked_at = self._sources.control.ask(question, Waits), self._clock()
        if not threads.finishes(self._question, _PATIENCE):
            # Some thread holds the GIL in native code.
            self._awaited = self._awaited._replace(is_python_wait=False, is_changing=False)
            return
        answer, self._question = self._question.result(), None
        if answer is not None:
            self._awaited, self._error = answer.awaited, answer.error
            self._python.update({python.id: python for python in answer.threads})

    def _with_python(self, worker: Worker, is_training: bool) -> Worker:
        if worker.id not in self._python and not is_training:
            return worker
        python = self._python.get(worker.id, PythonState())
        return worker._replace(kind=Kind.PYTHON, python=python, is_training=is_training)
