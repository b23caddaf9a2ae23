"""What a leader needs of the link. No method waits."""

from __future__ import annotations

import abc
from collections.abc import Collection

from hvdsafe.link.roster import Round
from hvdsafe.model.messages import Message
from hvdsafe.model.state import RankState


class Link(abc.ABC):
    rank: int
    size: int

    @abc.abstractmethod
    def leads(self, now: float) -> bool:
        """Returns whether this monitor hears no superior."""

    @abc.abstractmethod
    def own_state(self) -> RankState: ...

    @abc.abstractmethod
    def states(self, now: float) -> list[RankState]:
        """Returns one for each rank. That of a rank that has never been heard of has no pid."""

    @abc.abstractmethod
    def alarms(self) -> int:
        """Grows when a rank dies, fails or misses a deadline."""

    @abc.abstractmethod
    def ask(self, question: Message, ranks: Collection[int]) -> Round:
        """Puts it to this monitor and all below it. The round is complete once `ranks` have answered or left."""
