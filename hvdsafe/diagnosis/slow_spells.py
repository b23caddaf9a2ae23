"""When a job begins and ceases to be slow. Each spell is told once. The time is passed in."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from hvdsafe.diagnosis import slowness
from hvdsafe.model.state import NEVER, RankState, Spread
from hvdsafe.util.text import ranks_do, step_duration

_SLOWED = 1.25
_BACK_TO_NORMAL = 1.1
_HISTORY = 120  # of step times, two for each warn_after
_LONGEST_PATIENCE = 64  # times warn_after


class Change(NamedTuple):
    is_slow: bool
    headline: str
    ranks: tuple[int, ...] = ()
    cost: float = 0.0
    reason: str = slowness.Reason.UNKNOWN.value


class SlowSpells:
    def __init__(self) -> None:
        self.current: Change | None = None
        self._history: collections.deque[float] = collections.deque(maxlen=_HISTORY)
        self._noted_at = NEVER
        self._step_before = 0.0  # of a spell in which nobody is named
        self._pending: tuple[object, float] = (None, NEVER)  # the change that is being waited out, and since when
        self._spells = 0

    def update(self, now: float, states: Sequence[RankState], warn_after: float) -> Change | None:
        step = slowness.step_time(states)
        if step is None:  # a pause neither begins nor ends a spell
            return None
        change = self._change(states, step)
        key = change and (change.is_slow, bool(change.ranks))
        if key != self._pending[0]:
            self._pending = (key, now)
        if now - self._noted_at >= warn_after / 2 and change is None and self.current is None:
            self._noted_at = now
            self._history.append(step.usual)
        if change is None or now - self._pending[1] < self._patience(change) * warn_after:
            return None
        self._pending = (None, now)
        if change.is_slow:
            self._spells += 1
            self._step_before = self._step_before if change.ranks else median_low(self._history)
        self.current = change if change.is_slow else None
        return change

    def _patience(self, change: Change) -> float:
        # In units of warn_after. A rank is named on a whole window's evidence, and the rest waits for that. Each
        # further spell must last longer, so that a job whose batches drift does not warn all night.
        first = 0.0 if change.is_slow and change.ranks else 0.5
        return first + (min(2**self._spells - 1, _LONGEST_PATIENCE) if change.is_slow else 0)

    def _change(self, states: Sequence[RankState], step: Spread) -> Change | None:
        found, current = slowness.find(states), self.current
        if found is not None:
            is_known = current is not None and set(found.ranks) <= set(current.ranks)
            return None if is_known else Change(True, found.headline, found.ranks, found.cost, found.reason.value)
        if current is None:
            before = median_low(self._history) if self._history else step.usual
            if step.low < _SLOWED * before:
                return None
            return Change(True, slowness.slowdown(states, before, step.usual), cost=1 - before / step.usual)
        pace = f"a step takes {step_duration(step.usual)}."
        if current.ranks:
            return Change(False, f"{ranks_do(current.ranks, 'is', 'are')} no longer slow; {pace}", current.ranks)
        is_back = step.usual <= _BACK_TO_NORMAL * self._step_before
        return Change(False, f"the job is back to its speed; {pace}") if is_back else None
