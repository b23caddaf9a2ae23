"""Times a sample of the rank's steps, and splits each by what the training thread was in.

A step runs from the end of one reduction to the next end of the same one, so it needs no help from the program.
Between samples, the hooks pay one comparison.
"""

from __future__ import annotations

import collections
import math
import threading
import time
from collections.abc import Sequence
from time import monotonic_ns
from typing import Callable

from hvdsafe.model.state import Doing
from hvdsafe.record import layout
from hvdsafe.record.layout import Activity, StepTime
from hvdsafe.util import debug, threads

_SAMPLES_PER_WINDOW = 100
_SHORTEST_PERIOD = 0.01
_NEVER_DUE = 1 << 62


def _part_of(activity: Activity) -> str:
    if activity.doing is Doing.PYTHON:
        return "python"
    if activity.doing is Doing.INPUT:
        return "input"
    if not activity.traits & layout.COLLECTIVE:
        return "compute"
    return "shared" if activity.doing is Doing.CALL else "waiting"


class BusyClock:
    """How long some thread was in a kind of function.

    A call counts whole, when it ends. One that prefetches is out of time with the steps, and its parts vary far more.
    """

    def __init__(self) -> None:
        self.total = self.overlaps = 0
        self._inside: list[None] = []  # unlike a count, a list is safe without a lock
        self._since = 0

    def enter(self) -> None:
        if self._inside:
            self.overlaps += 1
        else:
            self._since = monotonic_ns()
        self._inside.append(None)

    def leave(self) -> None:
        self._inside.pop()
        if not self._inside:
            self.total += monotonic_ns() - self._since


class _Sample:
    """One step that is being timed."""

    def __init__(self, anchor: Activity, now: int, lead_in: int, clocks: dict[str, BusyClock]) -> None:
        self.anchor, self.began_at, self.charged_at = anchor, now, now
        # Eager reductions may look alike, and those of one step follow each other far sooner than the first came.
        self._run_ends_at = now + lead_in // 2 if anchor.doing is Doing.COLLECTIVE else now
        self.spent: dict[str, int] = collections.defaultdict(int)
        self.clocks = {part: (clock, clock.total, clock.overlaps) for part, clock in clocks.items()}
        self.bystanders: list[int] = []
        self.cpu_at_entry = 0

    def is_ended_by(self, finished: Activity, now: int) -> bool:
        if finished.name != self.anchor.name:
            # The run of look-alikes is over. Its time alone misleads after a pause, which makes the lead-in long.
            self._run_ends_at = now
            return False
        return now >= self._run_ends_at

    def result(self, number: int) -> StepTime:
        for part, (clock, before, overlaps) in self.clocks.items():
            if clock.overlaps == overlaps:  # work that is done in parallel may have room to spare
                self.spent[part] = clock.total - before
        self.spent["total"] = self.charged_at - self.began_at
        return StepTime(number, *(max(self.spent[part], 0) / 1e9 for part in StepTime._fields[1:]))


class Stopwatch:
    def __init__(self) -> None:
        # Python that the framework calls from inside a step, on threads of its own.
        self.generators, self.functions = BusyClock(), BusyClock()
        self.attach(lambda _: None, lambda: ())

    def attach(self, write: Callable[[bytes], object], service_threads: Callable[[], Sequence[int]]) -> None:
        self.due = _NEVER_DUE
        self.owner: memoryview | None = None  # the words of the slot whose step is being timed
        self._write, self._service_threads = write, service_threads
        self._sample: _Sample | None = None
        self._latest: collections.deque[bytes] = collections.deque(maxlen=layout.STEP_TIMES_KEPT)
        self._count = self._period = self._patience = 0
        self._has_reduced = False

    def sample_over(self, window: float) -> None:
        self._period = math.ceil(1e9 * max(window / _SAMPLES_PER_WINDOW, _SHORTEST_PERIOD))
        self._patience = self._period * _SAMPLES_PER_WINDOW // 4
        self.due = 0

    def switch(self, current: Activity, following: Activity) -> None:
        """Charges the time so far to the current activity. It is for the owner's thread."""
        sample, now = self._sample, monotonic_ns()
        if sample is None:
            return
        part = _part_of(current)
        sample.spent[part] += now - sample.charged_at
        sample.charged_at = now
        try:
            if part == "shared":
                sample.spent["shared_cpu"] += _cpu_without(sample.bystanders) - sample.cpu_at_entry
            if _part_of(following) == "shared":
                sample.bystanders = self._bystanders()
                sample.cpu_at_entry = _cpu_without(sample.bystanders)
        except OSError as error:  # one of those threads has ended
            debug.ignored(error)
            self.abandon()

    def count_as_compute(self, began_at: int) -> None:
        """Moves the time of a call that is no activity of its own to compute. It is for the owner's thread."""
        sample = self._sample
        if sample is not None:
            seconds = monotonic_ns() - max(began_at, sample.charged_at)
            sample.spent["compute"] += seconds
            sample.spent["python"] -= seconds

    def note_finish(self, words: memoryview, activity: Activity, outer: Activity, now: int, last_at: int) -> None:
        """`last_at` is when the last call of this kind finished, or 0."""
        if self.owner is words:
            self.switch(activity, outer)
        sample = self._sample
        if sample is not None:
            if self.owner is words and sample.is_ended_by(activity, now):
                self._publish(sample)
            elif activity.traits & layout.REDUCES and not self._has_reduced:
                self.abandon()  # it began with a broadcast of the first weights, or the like
            elif now - sample.began_at > self._patience:
                self._patience *= 2  # the anchor does not come again, or the steps are long
                self.abandon()
        if self._sample is None and now >= self.due and self._can_anchor(activity):
            lead_in = now - (last_at or now)
            self._sample = _Sample(activity, now, lead_in, {"generators": self.generators, "functions": self.functions})
            self.owner, self.due = words, 0

    def abandon(self) -> None:
        self._sample = self.owner = None

    def _can_anchor(self, activity: Activity) -> bool:
        # Votes and barriers stand in where there are no reductions, as under plain MPI.
        reduces = bool(activity.traits & layout.REDUCES)
        self._has_reduced |= reduces
        return reduces or (not self._has_reduced and bool(activity.traits & layout.COLLECTIVE))

    def _publish(self, sample: _Sample) -> None:
        self._count += 1
        self._latest.append(layout.STEP_TIME.pack(*sample.result(self._count)))
        self._write(b"".join(self._latest.copy()))
        took = sample.charged_at - sample.began_at
        self._patience = max(self._period * _SAMPLES_PER_WINDOW // 4, 4 * took)
        self.abandon()
        self.due = sample.began_at + self._period

    def _bystanders(self) -> list[int]:
        """Returns the threads whose CPU time is not the step's: those of Horovod and hvdsafe, and the program's other
        ones.
        """
        own = threading.get_ident()
        others = [thread for thread in threading.enumerate() if thread.ident != own and not threads.is_foreign(thread)]
        native_ids = {getattr(thread, "native_id", None) for thread in others}  # Python 3.7 does not know them
        return [found for found in native_ids.union(self._service_threads()) if found and threads.is_alive(found)]


def _cpu_without(thread_ids: Sequence[int]) -> int:
    theirs = sum(map(threads.cpu_nanoseconds, thread_ids))  # first, since it brings the process's sum up to date
    return time.process_time_ns() - theirs


stopwatch = Stopwatch()
