"""The sides of a mismatch: the ranks that wait at the same place, and which of them have made fewer steps."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from hvdsafe.diagnosis.roles import Job, describe, how_far
from hvdsafe.model.evidence import NO_EVIDENCE, Evidence
from hvdsafe.model.state import RankState
from hvdsafe.model.verdict import ranks_of
from hvdsafe.report import place
from hvdsafe.util.text import name_ranks, ranks_do

_SIDES_TOLD = 4
_NUMBER = re.compile(r"\d+")


class Shortfall(NamedTuple):
    ranks: tuple[int, ...]
    text: str


def where(job: Job, evidence: Mapping[int, Evidence], culprits: set[int]) -> str:
    """Returns the line and position of each side, those of the culprits first."""
    alike = defaultdict(list)
    for state in job.states:
        line = place.own_line(evidence.get(state.rank, NO_EVIDENCE))
        if state.pid:
            alike[state.rank not in culprits, describe(state), line, how_far(state)].append(state)
    sides = sorted(alike.items(), key=lambda side: (side[0][0], -len(side[1]), side[1][0].rank))[:_SIDES_TOLD]
    told = []
    for (_, call, line, _), states in sides:
        position = place.position(states[0], {rank: evidence[rank] for rank in ranks_of(states) if rank in evidence})
        told.append(f"{name_ranks(ranks_of(states))} {f'at {line}' if line else f'in {call}'} ({position})")
    return "; ".join(told)


def shortfall(job: Job) -> Shortfall | None:
    """Returns the ranks that have made the fewest steps, where the program's own counts show that some have."""
    states = [state for state in job.states if state.pid]
    # Calls are no steps, and a program that runs ahead of its GPU has counted steps that it has not made.
    is_counted = all(state.pace.position or not state.pace.counts_calls for state in states)
    is_ahead = any(state.queue.unfinished for state in states)
    if not is_counted or is_ahead or len({_NUMBER.sub("", how_far(state)) for state in states}) != 1:
        return None
    fewest, most = min(map(_count, states)), max(states, key=_count)
    behind = [state for state in states if _count(state) == fewest]
    if fewest == _count(most):
        return None
    counts = f"{how_far(behind[0])}, against {how_far(most)} on rank {most.rank}"
    return Shortfall(ranks_of(behind), f"{ranks_do(ranks_of(behind), 'has', 'have')} made fewer steps ({counts})")


def _count(state: RankState) -> list[int]:
    return [int(number) for number in _NUMBER.findall(how_far(state))]
