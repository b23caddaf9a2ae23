"""The sides of a mismatch: the ranks that wait at the same place, and which of them have made fewer steps."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from hvdsafe.diagnosis.roles import Job, describe, how_far
from hvdsafe.model.evidence import NO_EVIDENCE, Evidence
from hvdsafe.model.state import CallState, Doing, Loop, RankState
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
        line = _line_of(state, evidence.get(state.rank, NO_EVIDENCE))
        if state.pid:
            alike[state.rank not in culprits, describe(state), line, how_far(state)].append(state)
    sides = sorted(alike.items(), key=lambda side: (side[0][0], -len(side[1]), side[1][0].rank))[:_SIDES_TOLD]
    told = []
    for (_, call, line, _), states in sides:
        position = place.position(states[0], {rank: evidence[rank] for rank in ranks_of(states) if rank in evidence})
        told.append(f"{name_ranks(ranks_of(states))} {f'at {line}' if line else f'in {call}'} ({position})")
    return "; ".join(told)


def _line_of(state: RankState, found: Evidence) -> str:
    # A program runs ahead of its GPU, so its stack is not where the collective was called.
    running = state.queue.having(CallState.RUNNING)
    return running[0].line if running else place.own_line(found)


def shortfall(job: Job) -> Shortfall | None:
    """Returns the ranks that have made fewer steps than the rest, where the program's own counts show that."""
    states = [state for state in job.states if state.pid]
    # Calls are no steps, and a program that runs ahead of its GPU has counted steps that it has not made.
    is_counted = all(state.pace.position or not state.pace.counts_calls for state in states)
    if not is_counted or any(state.queue.unfinished for state in states):
        return None
    # A rank that has skipped a batch has as many optimizer steps as those that wait for it in their next one.
    if all(state.pace.backward_passes and state.pace.loop is not Loop.CONFIGURED for state in states):
        return _with_fewest_passes(states)
    has_epochs = all(how_far(state).startswith("epoch ") for state in states)
    fewer = _out_of_the_epoch(states) if has_epochs else _with_the_lowest_count(states)
    others = [state for state in states if state.rank not in fewer]
    if not fewer or not others:
        return None
    counts = f"{how_far(job.states[min(fewer)])}, against {how_far(others[0])} on rank {others[0].rank}"
    if has_epochs:
        counts = f"rank {others[0].rank} is still at {how_far(others[0])}"
    return Shortfall(tuple(sorted(fewer)), f"{ranks_do(fewer, 'has', 'have')} made fewer steps ({counts})")


def _with_fewest_passes(states: list[RankState]) -> Shortfall | None:
    fewest, most = (extreme(states, key=lambda state: state.pace.backward_passes) for extreme in (min, max))
    behind = [state for state in states if state.pace.backward_passes == fewest.pace.backward_passes]
    if len(behind) == len(states) or any(state.work.doing is Doing.CALL for state in behind):
        return None
    counts = f"{fewest.pace.backward_passes} backward passes, against {most.pace.backward_passes} on rank {most.rank}"
    return Shortfall(ranks_of(behind), f"{ranks_do(ranks_of(behind), 'has', 'have')} made fewer steps ({counts})")


def _out_of_the_epoch(states: list[RankState]) -> set[int]:
    """Returns the ranks that have left an epoch in the midst of which others still train."""
    training = [_count(state) for state in states if ", step " in how_far(state)]
    epoch, step = min(training, default=(0, 0))
    staying = {state.rank for state in states if how_far(state).startswith(f"epoch {epoch}, step ")}
    return {state.rank for state in states} - staying if step else set()


def _with_the_lowest_count(states: list[RankState]) -> set[int]:
    if len({_NUMBER.sub("", how_far(state)) for state in states}) != 1:
        return set()
    lowest = min(map(_count, states))
    behind = [state for state in states if _count(state) == lowest]
    # One that is inside a step has not left any out. It has only not counted this one yet.
    return set() if any(state.work.doing is Doing.CALL for state in behind) else set(ranks_of(behind))


def _count(state: RankState) -> tuple[int, ...]:
    return tuple(map(int, _NUMBER.findall(how_far(state))))
