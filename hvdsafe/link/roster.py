"""The latest state of every rank that this monitor has heard of, and the answers to its question."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from hvdsafe.model.evidence import Evidence
from hvdsafe.model.state import Failure, RankState


class Roster:
    def __init__(self) -> None:
        self.states: dict[int, RankState] = {}
        self.alarms = 0  # grows whenever a state should be judged at once

    def update(self, state: RankState) -> None:
        known = self.states.get(state.rank)
        # States can overtake each other on two paths. Nothing brings a rank back to life.
        if known is None or state.dead or not known.dead:
            self.states[state.rank] = state
            self.alarms += _alarm(state) != (_NO_ALARM if known is None else _alarm(known))


def _alarm(state: RankState) -> tuple[bool, Failure, bool, bool]:
    return state.dead, state.trouble.failure, bool(state.limit.overdue), state.seen_at - state.liveness.examined_at < 1


_NO_ALARM = _alarm(RankState(0))


class Round:
    """The answers to one question, as they come in."""

    def __init__(self, ranks: Collection[int]) -> None:
        self.answers: dict[int, Evidence] = {}
        self._unanswered = set(ranks)

    def add(self, ranks: Iterable[int], evidence: Evidence) -> None:
        for rank in ranks:
            self.answers[rank] = evidence
            self._unanswered.discard(rank)

    def stop_waiting_for(self, rank: int) -> None:
        self._unanswered.discard(rank)

    def is_complete(self) -> bool:
        return not self._unanswered
