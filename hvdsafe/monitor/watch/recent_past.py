"""Keeps what a rank did in its last minutes, for the report's timeline. The time is passed in."""

from __future__ import annotations

import collections

from hvdsafe.model.evidence import Event, Evidence, StepMark

_EVENTS = 64
_MARKS = 160  # one for each look at most, so four minutes or more under the default limits
_MARKS_FOR_THE_MEDIAN = 32


def _step_times(marks: list[tuple[float, int]]) -> list[float]:
    return [(t1 - t0) / (n1 - n0) for (t0, n0), (t1, n1) in zip(marks, marks[1:]) if n1 > n0]


class RecentPast:
    def __init__(self) -> None:
        self._events: collections.deque[tuple[float, str]] = collections.deque(maxlen=_EVENTS)
        self._marks: collections.deque[tuple[float, int]] = collections.deque(maxlen=_MARKS)

    @property
    def is_empty(self) -> bool:
        return not self._events

    def note_activity(self, at: float, name: str) -> None:
        self._events.append((at, name))

    def note_step(self, at: float, count: int) -> None:
        if not self._marks or self._marks[-1][1] != count:
            self._marks.append((at, count))

    def median_step_time(self) -> float:
        gaps = sorted(_step_times(list(self._marks)[-_MARKS_FOR_THE_MEDIAN:]))
        return round(gaps[len(gaps) // 2], 6) if gaps else 0.0

    def step_times_since(self, start: float, fewest: int) -> list[float]:
        """Returns at least `fewest`, reaching further back if need be. Empty if it has not stepped for that long."""
        marks = list(self._marks)
        if len(marks) <= fewest or (marks[0][0] > start and len(marks) < _MARKS):
            return []
        return _step_times(marks[-max(sum(at >= start for at, _ in marks), fewest + 1) :])

    def as_evidence(self, now: float) -> Evidence:
        """May be called on any thread."""
        marks = list(self._marks.copy())
        # The count falls once where the program turns from being counted by its calls to its own steps.
        steps = [0] + [max(later - earlier, 0) for (_, earlier), (_, later) in zip(marks, marks[1:])]
        return Evidence(
            events=tuple(Event(round(now - at, 3), name) for at, name in self._events.copy()),
            step_marks=tuple(StepMark(round(now - at, 3), count) for (at, _), count in zip(marks, steps)),
        )
