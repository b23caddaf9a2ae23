"""Finds the ranks that hold the others back in the usual step. It never ends a job.

Outside compiled steps a rank's own time is measured. Inside one, work and waiting look alike, so own time is what
can be shown to be work: CPU time, GPU use, or Python that the step calls.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence
from statistics import median_low
from typing import NamedTuple

from hvdsafe.model.state import RankState, Split, Spread
from hvdsafe.util.text import name_ranks, ranks_do, step_duration

_SMALLEST_COST = 0.08  # of a step
_SHORTEST_DELAY = 0.002  # less is lost in Horovod's cycle
# Work in a compiled step may overlap other work, so it shows a bottleneck only if it fills most of the step.
_FULL = 0.75
_SAME_PACE = 1.25
_ORDINARY_THROTTLING = "power cap"


class Reason(enum.Enum):
    INPUT = "input"
    PYTHON = "python"
    COMPUTE = "compute"
    THROTTLED_GPU = "throttled_gpu"
    BUSY_HOST = "busy_host"
    UNKNOWN = "unknown"


_EXPLANATIONS = {
    Reason.INPUT: "its input is slow",
    Reason.PYTHON: "it spends longer in Python code",
    Reason.COMPUTE: "it takes longer to compute",
    Reason.THROTTLED_GPU: "its GPU is throttled",
    Reason.BUSY_HOST: "its host is busy, so it waits for a CPU",
}


class Slowness(NamedTuple):
    ranks: tuple[int, ...]
    cost: float  # the share of the throughput that is lost
    reason: Reason
    headline: str


class OwnTime(NamedTuple):
    seconds: Spread
    parts: Mapping[Reason, float]


def splits_of(states: Sequence[RankState]) -> list[Split] | None:
    """Returns None unless all ranks are stepping, and in time with each other."""
    splits = [state.pace.split for state in states if state.pace.split is not None]
    usual = [split.total.usual for split in splits]
    return splits if len(splits) == len(states) and 0 < max(usual) <= _SAME_PACE * min(usual) else None


def _lone_steps(states: Sequence[RankState]) -> list[Spread] | None:
    """Returns each rank's step time, or None unless all are stepping at what may be their own pace."""
    steps = [state.pace.lone_step for state in states if state.pace.lone_step is not None]
    return steps if len(steps) == len(states) else None


def step_time(states: Sequence[RankState]) -> Spread | None:
    """Returns the job's usual step time, or None while it pauses, as for validation."""
    steps = _lone_steps(states) or [split.total for split in splits_of(states) or ()]
    return _middle(steps) if steps else None


def _middle(spreads: Sequence[Spread]) -> Spread:
    return Spread(*map(median_low, zip(*spreads)))


def _sum(one: Spread, other: Spread) -> Spread:
    # Chance seldom moves both to their bounds at once.
    usual = one.usual + other.usual
    below = math.hypot(one.usual - one.low, other.usual - other.low)
    above = math.hypot(one.high - one.usual, other.high - other.usual)
    return Spread(usual - below, usual, usual + above)


def _stretches(splits: Sequence[Split]) -> list[float]:
    """Returns how much longer CPU work takes for want of a core.

    To stretch only some ranks would make those look slow.
    """
    is_known = all(split.cores_used for split in splits)
    return [1 + split.cores_lacking / split.cores_used if is_known else 1.0 for split in splits]


def own_times(splits: Sequence[Split]) -> list[OwnTime]:
    stretched = list(zip(splits, _stretches(splits)))
    # The rank that keeps most threads busy shows how many seconds of CPU time fit into one second of a step.
    rates = [split.shared_cpu.usual * stretch / split.shared for split, stretch in stretched if split.shared]
    parallelism = max([1.0, *rates])
    has_gpus = any(split.gpu_share is not None for split in splits)  # then the CPU mostly feeds them, in parallel
    return [_own_time(split, 0.0 if has_gpus else stretch / parallelism) for split, stretch in stretched]


def _own_time(split: Split, seconds_per_cpu_second: float) -> OwnTime:
    serial = _sum(split.outside, Spread(*(cpu * seconds_per_cpu_second for cpu in split.shared_cpu)))
    compute = split.compute + split.shared_cpu.usual * seconds_per_cpu_second
    on_gpu = Spread(*(seconds * (split.gpu_share or 0.0) for seconds in split.total))
    called_for = Reason.INPUT if split.generators >= split.called_back.usual / 2 else Reason.PYTHON
    # These may run side by side, so the longest is the rank's own time.
    measures = [
        OwnTime(serial, {Reason.PYTHON: split.python, Reason.INPUT: split.input, Reason.COMPUTE: compute}),
        OwnTime(on_gpu, {Reason.COMPUTE: on_gpu.usual}),
        OwnTime(split.called_back, {called_for: split.called_back.usual}),
    ]
    return max(measures, key=lambda measure: measure.seconds.usual)


def find(states: Sequence[RankState]) -> Slowness | None:
    return _by_rate(states) or _by_own_time(states)


def _by_rate(states: Sequence[RankState]) -> Slowness | None:
    """Finds the ranks that take fewer steps. Where ranks average their weights by the clock, nobody waits for those."""
    steps = _lone_steps(states)
    if steps is None:
        return None
    others = _middle(steps)
    slow = [rank for rank, own in enumerate(steps) if own.low > others.high and own.usual > _SAME_PACE * others.usual]
    if not slow:
        return None
    slowest = max(slow, key=lambda rank: steps[rank].usual)
    cost = sum(1 - others.usual / steps[rank].usual for rank in slow) / len(states)
    headline = (
        f"{ranks_do(slow, 'is', 'are')} slow, which costs {cost:.0%} of the job's throughput. Rank {slowest} on "
        f"{states[slowest].host} takes {others.usual / steps[slowest].usual:.0%} as many steps as the others: "
        f"each takes {step_duration(steps[slowest].usual)}, and theirs {step_duration(others.usual)}."
    )
    return Slowness(tuple(slow), cost, Reason.UNKNOWN, headline)


def _by_own_time(states: Sequence[RankState]) -> Slowness | None:
    """Finds the ranks that work longest in steps that all take together."""
    splits = splits_of(states)
    if splits is None:
        return None
    owns, step = own_times(splits), _middle([split.total for split in splits]).usual
    others = _middle([own.seconds for own in owns])
    outside = _middle([split.outside for split in splits])
    least = max(_SMALLEST_COST * step, _SHORTEST_DELAY)

    def stands_out(own: Spread, usual: Spread) -> bool:
        return own.low > usual.high and own.usual - usual.usual >= least

    slow = [
        rank
        for rank, (own, split) in enumerate(zip(owns, splits))
        if stands_out(own.seconds, others) and (stands_out(split.outside, outside) or own.seconds.usual >= _FULL * step)
    ]
    if not slow:
        return None
    slowest = max(slow, key=lambda rank: owns[rank].seconds.usual)
    rest = sorted(set(range(len(states))).difference(slow), key=lambda rank: owns[rank].seconds.usual)
    own = min(owns[slowest].seconds.usual, step)
    delay = own - owns[rest[-1]].seconds.usual
    if delay < least:
        return None
    peer = rest[len(rest) // 2]
    reason = _reason(states[slowest], states[peer], owns[slowest], owns[peer], delay / step)
    explanation = _EXPLANATIONS[reason]
    if reason is Reason.THROTTLED_GPU:
        explanation += f" ({', '.join(states[slowest].device.gpu_throttling)})"
    headline = (
        f"{ranks_do(slow, 'is', 'are')} slow, which costs {delay / step:.0%} of the job's throughput. "
        f"Of each step's {step_duration(step)}, rank {slowest} on {states[slowest].host} works for "
        f"{step_duration(own)} and the others for {step_duration(owns[peer].seconds.usual)}: {explanation}."
    )
    return Slowness(tuple(slow), delay / step, reason, headline)


def _reason(slow: RankState, peer: RankState, own: OwnTime, peers_own: OwnTime, cost: float) -> Reason:
    assert slow.pace.split and peer.pace.split
    largest = max(own.parts, key=lambda reason: own.parts[reason] - peers_own.parts.get(reason, 0.0))
    if largest is Reason.COMPUTE and set(slow.device.gpu_throttling) - set(peer.device.gpu_throttling):
        return Reason.THROTTLED_GPU
    # A rank that only has more to do is also queued for longer, but no longer for each second that it runs.
    stretch, peers_stretch = _stretches([slow.pace.split, peer.pace.split])
    queued_beyond_that = slow.pace.split.cores_used * (stretch - peers_stretch)
    return Reason.BUSY_HOST if queued_beyond_that >= cost / 2 else largest


def slowdown(states: Sequence[RankState], before: float, now: float) -> str:
    """Returns the headline for a job whose steps have become longer, where `find` names nobody."""
    headline = (
        f"the job has slowed: a step takes {step_duration(now)} and took {step_duration(before)}, which costs "
        f"{1 - before / now:.0%} of the throughput. No rank can be shown to be the cause."
    )
    throttled = [state.rank for state in states if set(state.device.gpu_throttling) - {_ORDINARY_THROTTLING}]
    return headline + (f" The GPU of {name_ranks(throttled)} is throttled." if throttled else "")
