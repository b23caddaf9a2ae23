"""Compares how many collectives the members of each group have begun."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hvdsafe.model.state import NEVER, Doing, RankState


class Lag(NamedTuple):
    is_ahead: bool  # it has begun a collective that another member has not
    is_surely_ahead: bool  # and that member does not hold the GIL, without which its count is not brought up to date
    is_behind: bool  # another has begun a collective or a vote that it has not
    has_joined_a_waiter: bool  # a member waits in a collective that it has begun too
    shortfall: str  # in words, to follow "rank 3"


def compare(states: Sequence[RankState]) -> dict[int, Lag]:
    """Returns the lags of the ranks whose counts are known."""
    counted = [state for state in states if state.groups.counts]
    if not counted:
        return {}
    most: dict[str, int] = {}
    fewest: dict[str, int] = {}
    fewest_fresh: dict[str, int] = {}
    awaited = set()
    for state in counted:
        # The last collectives before a sudden death may not have been counted.
        is_exact = not state.dead or state.process.left_at > NEVER
        for group, begun, is_awaited in state.groups.counts:
            most[group] = max(begun, most.get(group, begun))
            if is_exact:
                fewest[group] = min(begun, fewest.get(group, begun))
            if is_exact and not state.groups.changed_at_last_read:
                fewest_fresh[group] = min(begun, fewest_fresh.get(group, begun))
            if is_awaited and begun:
                awaited.add((group, begun))
    votes = max((state.pace.votes for state in states if state.work.doing is Doing.VOTE), default=0)
    lags = {}
    for state in counted:
        own = state.groups.counts
        short = next((count for count in own if count.begun < most[count.group]), None)
        told = None if state.groups.changed_at_last_read else short
        lags[state.rank] = Lag(
            is_ahead=any(count.begun > fewest.get(count.group, count.begun) for count in own),
            is_surely_ahead=any(count.begun > fewest_fresh.get(count.group, count.begun) for count in own),
            is_behind=short is not None or state.pace.votes < votes,
            has_joined_a_waiter=any((count.group, count.begun) in awaited for count in own),
            shortfall=f"has not begun collective {told.begun + 1} of {told.group}" if told else "",
        )
    return lags
