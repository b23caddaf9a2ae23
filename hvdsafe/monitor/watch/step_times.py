"""Sums up the steps that the rank has timed lately, with what its host and GPU did meanwhile."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Sequence
from statistics import median_low
from typing import Callable

from hvdsafe.model.state import NEVER, Device, Pace, Split, Spread
from hvdsafe.monitor.watch.core_use import CoreUse
from hvdsafe.monitor.watch.procfs import ThreadTime
from hvdsafe.monitor.watch.recent_past import RecentPast
from hvdsafe.record.layout import StepTime

_FEWEST_STEPS = 16
# A change shows in the bounds only once it fills most of the window, so the window is longer than what must be shown.
_WINDOW_FACTOR = 1.25
_CERTAINTY = 3.5  # standard deviations


def spread(values: Sequence[float]) -> Spread:
    """Returns the median, and the values between which the true one lies, whatever their distribution."""
    ordered = sorted(round(value, 5) for value in values)
    margin = max(0, math.floor((len(ordered) - _CERTAINTY * math.sqrt(len(ordered))) / 2))
    return Spread(ordered[margin], median_low(ordered), ordered[-1 - margin])


def lone_step(past: RecentPast, now: float, seconds: float, pace: Pace) -> Spread | None:
    """Returns the time from one step to the next, if the rank has been stepping for `seconds` and still is."""
    times = past.step_times_since(now - _WINDOW_FACTOR * seconds, _FEWEST_STEPS)
    return spread(times) if times and now - pace.progress_at <= _longest_pause(seconds, pace.step_time) else None


def _longest_pause(seconds: float, step_time: float) -> float:
    return max(seconds / 2, 4 * step_time)


class StepTimes:
    def __init__(self, thread_times: Callable[[], dict[int, ThreadTime]]) -> None:
        self.split: Split | None = None
        self._core_use = CoreUse(thread_times)
        self._steps: collections.deque[tuple[float, StepTime]] = collections.deque()
        self._gpu_uses: collections.deque[tuple[float, int]] = collections.deque()
        self._first_at = self._summed_at = NEVER

    def update(
        self, now: float, timed: Sequence[StepTime], seconds: float, device: Device, services: Collection[int]
    ) -> None:
        """`seconds` is how long a rank must be slow to be called so."""
        known = self._steps[-1][1].number if self._steps else 0
        new = [(now, step) for step in timed if step.number > known]
        if new:
            self._first_at = self._first_at if self._steps else now
            self._steps.extend(new)
            if device.gpu_use is not None:
                self._gpu_uses.append((now, device.gpu_use))
            self._core_use.note_steps(now, [step.total for _, step in new], seconds, services)
        while len(self._steps) > _FEWEST_STEPS and self._steps[0][0] < now - _WINDOW_FACTOR * seconds:
            self._steps.popleft()
        while self._gpu_uses and self._gpu_uses[0][0] < self._steps[0][0]:
            self._gpu_uses.popleft()
        if len(self._steps) < _FEWEST_STEPS or now - self._first_at < seconds:
            return
        if now - self._steps[-1][0] > _longest_pause(seconds, self._steps[-1][1].total):
            self.split = None
        elif new and now - self._summed_at >= seconds / 12:
            self.split, self._summed_at = self._sum_up(), now

    def _sum_up(self) -> Split:
        steps = [step for _, step in self._steps]
        cores = self._core_use.usual()

        def usual(part: str) -> float:
            return round(float(median_low(getattr(step, part) for step in steps)), 5)

        return Split(
            total=spread([step.total for step in steps]),
            outside=spread([step.python + step.input + step.compute for step in steps]),
            shared_cpu=spread([step.shared_cpu for step in steps]),
            called_back=spread([max(step.generators, step.functions) for step in steps]),
            python=usual("python"),
            input=usual("input"),
            compute=usual("compute"),
            shared=usual("shared"),
            generators=usual("generators"),
            cores_used=round(cores.used, 3),
            cores_lacking=round(cores.lacking, 3),
            gpu_share=median_low(use for _, use in self._gpu_uses) / 100 if self._gpu_uses else None,
        )
