"""How many cores a rank uses, and how many it lacks, while it steps.

Pauses are left out. A rank 0 that validates has the cores to itself, and its peers would look starved beside it.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence
from statistics import median_low
from typing import Callable, NamedTuple

from hvdsafe.model.state import NEVER
from hvdsafe.monitor.watch.procfs import ThreadTime

_LOOKS = 16  # in a window
_FEWEST_LOOKS = 4
_PAUSE = 2.5  # times the lower quartile; in a job that pauses often, the median is a pause
_LENGTHS_KEPT = 64


class Cores(NamedTuple):
    used: float = 0.0
    lacking: float = 0.0


def _is_pause(length: float, recent: Collection[float]) -> bool:
    return length > _PAUSE * sorted(recent)[len(recent) // 4]


class CoreUse:
    def __init__(self, thread_times: Callable[[], dict[int, ThreadTime]]) -> None:
        self._thread_times = thread_times
        self._looks: collections.deque[Cores] = collections.deque(maxlen=_LOOKS)
        self._latest: Cores | None = None  # it counts once the next steps show that no pause had begun
        self._gaps: collections.deque[float] = collections.deque(maxlen=_LENGTHS_KEPT)
        self._step_lengths: collections.deque[float] = collections.deque(maxlen=_LENGTHS_KEPT)
        self._threads: dict[int, ThreadTime] = {}
        self._threads_at = self._steps_at = NEVER

    def usual(self) -> Cores:
        """Returns zero while it is not known."""
        if len(self._looks) < _FEWEST_LOOKS:
            return Cores()
        return Cores(*map(median_low, zip(*self._looks)))

    def note_steps(self, now: float, lengths: Sequence[float], window: float, services: Collection[int]) -> None:
        if self._has_paused(now, lengths):
            self._threads = {}
        elif self._latest is not None:
            self._looks.append(self._latest)
        self._latest = self._look(now, services) if now - self._threads_at >= window / _LOOKS else None

    def _has_paused(self, now: float, lengths: Sequence[float]) -> bool:
        # A pause falls either into a timed step or between two.
        gap, self._steps_at = now - self._steps_at, now
        self._gaps.append(gap)
        self._step_lengths.extend(lengths)
        return _is_pause(gap, self._gaps) or _is_pause(max(lengths), self._step_lengths)

    def _look(self, now: float, services: Collection[int]) -> Cores | None:
        before, self._threads = self._threads, self._thread_times()
        seconds, self._threads_at = now - self._threads_at, now
        workers = (before.keys() & self._threads.keys()).difference(services)
        if not workers:
            return None
        ran = sum(self._threads[thread].ran - before[thread].ran for thread in workers)
        queued = sum(self._threads[thread].queued - before[thread].queued for thread in workers)
        return Cores(ran / seconds, queued / seconds)
