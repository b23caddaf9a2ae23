"""Decides which kind of waiting a rank without progress is in. docs/causes.md has the table that this follows."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hvdsafe.diagnosis import known_waits, work
from hvdsafe.diagnosis.work import Measurement, Relevance
from hvdsafe.model.samples import Examination, Kind, Sample, Sensor, Sleep, Use, Worker
from hvdsafe.model.state import Waiting
from hvdsafe.util.text import size

SAMPLES_AFTER_A_SPIN = 3  # a spinning wait can miss a sample or two on a loaded host


class Finding(NamedTuple):
    waiting: Waiting
    reason: str = ""  # such as: its thread "uploader" is sending (12 MB/s)
    failed_sensor: str = ""
    has_endless_input: bool = False


class _Spin(NamedTuple):
    """The last sample in which native code used the CPU."""

    at: float
    sample: Sample
    workers: list[Worker]
    samples_since: int = 0


class StallJudge:
    """Judges the samples of one stall in turn. The time is passed in."""

    def __init__(self) -> None:
        self.awaited: frozenset[int] = frozenset()
        self._excess: dict[int, Use] = {}
        self._spin: _Spin | None = None
        self._sleeps: dict[int, collections.Counter[Sleep]] = collections.defaultdict(collections.Counter)

    @property
    def spins(self) -> bool:
        """Native code uses the CPU, and only an examination can tell whether it computes or waits."""
        return self._spin is not None

    def judge(self, now: float, sample: Sample) -> list[tuple[float, Finding]]:
        """Returns what the sample shows, with the time that each finding is about."""
        sample = sample._replace(workers=tuple(self._with_usual_sleep(found, sample) for found in sample.workers))
        works = work.measure(sample, self._excess)
        self._excess = {found.worker.id: found.excess for found in works}
        awaited = [found for found in works if found.relevance is Relevance.AWAITED]
        self.awaited = frozenset(found.worker.id for found in awaited).union(sample.awaited.ids)
        finding = next(_signs_of_work(works, awaited, sample), Finding(Waiting.BLOCKED))
        spinning = [found.worker for found in works if found.computes]
        earlier, self._spin = self._spin, None
        if finding.waiting is Waiting.BLOCKED and spinning:
            self._spin = _Spin(now, sample, spinning)
        elif earlier is not None and earlier.samples_since < SAMPLES_AFTER_A_SPIN:
            self._spin = earlier._replace(samples_since=earlier.samples_since + 1)
        elif earlier is not None:  # it has come to an end, so it was no endless wait
            return [(earlier.at, _computing_natively(earlier.workers, earlier.sample)), (now, finding)]
        return [(now, finding)]

    def judge_spin(self, examination: Examination) -> Finding:
        assert self._spin is not None
        sample = self._spin.sample
        computing = known_waits.not_waiting(self._spin.workers, examination)
        if not computing or known_waits.is_endless_input(computing, sample, examination):
            return Finding(Waiting.BLOCKED, has_endless_input=bool(computing))
        return _computing_natively(computing, sample)

    def _with_usual_sleep(self, worker: Worker, sample: Sample) -> Worker:
        """Gives a training thread that was found awake among signals the sleep that it is most often found in.

        On a loaded host such a thread waits for a core most of the time, whether it loops or is blocked.
        """
        if not worker.is_training:
            return worker
        seen = self._sleeps[worker.id]
        if worker.sleep is not Sleep.UNKNOWN:
            seen[worker.sleep] += 1
        elif seen and sample.was_interrupted:
            return worker._replace(sleep=seen.most_common(1)[0][0])
        return worker


def _signs_of_work(works: Sequence[Measurement], awaited: Sequence[Measurement], sample: Sample) -> Iterator[Finding]:
    """Yields the strongest first."""
    for found in sorted(works, key=lambda found: (found.relevance, -sum(found.moved.values()))):
        if found.moves_data:
            # A server may be moving the data of other clients, for ever.
            yield Finding(
                Waiting.OPAQUE if found.worker.kind is Kind.SERVER else Waiting.ADVANCING, _moving(found, sample)
            )
    for found in works:
        if found.memory_growth and found.worker.kind is not Kind.SERVER:
            yield Finding(
                Waiting.ADVANCING, f"{_name(found.worker)} is filling memory ({_rate(found.memory_growth, sample)})"
            )
    if sample.shuffle_buffer_grew and sample.in_framework:
        yield Finding(Waiting.ADVANCING, "it is filling a shuffle buffer")
    for found in works:
        worker = found.worker
        is_another_command = found.relevance is Relevance.AWAITED and worker.is_newborn
        if worker.kind in (Kind.CHILD, Kind.SERVER) and (found.computes or is_another_command):
            yield _computing("running", worker, sample)
        if found.computes and worker.python.has_moved:
            yield _computing("computing in Python", worker, sample)
        if (
            found.relevance is Relevance.POSSIBLE
            and work.reads_blocks(worker.done)
            and "reading" in found.moved
            and not found.computes
        ):
            yield Finding(Waiting.OPAQUE, _moving(found, sample))
    acting = [found for found in awaited if work.acts_by_itself(found.worker, sample)]
    for found in acting:
        yield from _light_work(found, sample)
    for found in awaited:
        if found.worker.got_messages:
            yield Finding(Waiting.POLLING, f"{_name(found.worker)} is getting messages")
    if sample.awaits_another or (sample.awaited.is_changing and any(found.worker.done.wakeups for found in awaited)):
        yield Finding(Waiting.OPAQUE, "it is handing out work")
    unseen = sample.error or _unseen([found.worker for found in acting], sample)
    if unseen:
        yield Finding(Waiting.POLLING, "it is hidden by a failed sensor", failed_sensor=unseen)


def _light_work(found: Measurement, sample: Sample) -> Iterator[Finding]:
    worker, done = found.worker, found.worker.done
    moved = {doing: count for doing, count in found.moved.items() if doing != "writing" or work.writes_blocks(done)}
    if moved and not found.computes:
        yield Finding(Waiting.OPAQUE, _moving(found._replace(moved=moved), sample))
    # Python writes one byte for each signal.
    if done.written > (done.write_calls if sample.was_interrupted and worker.is_training else 0):
        yield Finding(Waiting.POLLING, f"{_name(worker)} is printing ({_rate(done.written, sample)})")
    is_woken_by_socket = worker.sleep is Sleep.SOCKET and done.wakeups and not sample.was_interrupted
    may_be_talking = Sensor.SLEEPS in sample.missing and done.wakeups and done.messages
    # An ignored signal can wake a thread unseen, as SIGCHLD does while another thread starts a process.
    if (is_woken_by_socket or may_be_talking) and not worker.has_silent_socket:
        yield Finding(Waiting.POLLING, f"{_name(worker)} is getting messages")


def _unseen(acting: Sequence[Worker], sample: Sample) -> str:
    """Names a missing sensor that could have shown work. A thread that never runs does none."""
    has_run = any(worker.done.runnable or worker.done.wakeups for worker in acting)
    if has_run and Sensor.IO in sample.missing:
        return f"it cannot read {Sensor.IO.value}"
    may_download = sample.reads_input and any(worker.done.runnable for worker in sample.workers)
    if Sensor.SOCKETS in sample.missing and (may_download or (has_run and not sample.awaited.is_python_wait)):
        return f"it cannot read {Sensor.SOCKETS.value}"
    return ""


def _computing_natively(workers: Sequence[Worker], sample: Sample) -> Finding:
    return _computing("computing in native code", max(workers, key=lambda worker: worker.done.cpu), sample)


def _computing(doing: str, worker: Worker, sample: Sample) -> Finding:
    return Finding(Waiting.OPAQUE, f"{_name(worker)} is {doing} ({worker.done.cpu / sample.seconds:.0%} of a core)")


def _moving(found: Measurement, sample: Sample) -> str:
    doing = max(found.moved, key=found.moved.__getitem__)
    return f"{_name(found.worker)} is {doing} ({_rate(found.moved[doing], sample)})"


def _rate(count: float, sample: Sample) -> str:
    return f"{size(count / sample.seconds)}/s"


def _name(worker: Worker) -> str:
    if worker.is_training:
        return "its training thread"
    if worker.kind is Kind.PYTHON:
        return f'its thread "{worker.python.name}"'
    return f"its {worker.kind.value} {worker.id} ({worker.name})"
