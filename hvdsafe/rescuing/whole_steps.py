"""Decides at which collectives a rank's weights are shown to be those of a whole step.

A mark is a place between two steps: `step()`, a vote on the next batch, or the start of a batch in Keras or RETURNN.
An exchange is a framework's averaging of gradients, before which the framework applies none of them. Whatever else
the program does is unseen, so a collective of its own shows nothing.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

_MOST_IDENTITIES = 64  # arbitrary; a program with more has no order that could be followed
_REMEDY = "hvdsafe.step() and then hvdsafe.barrier() after each update would show that"
_LATER_EXCHANGE = "it had averaged gradients before in the same step, and may have applied those"
_UNMARKED = "nothing showed that this averaging of gradients is the first of a step; call hvdsafe.step() after each one"
_LOCAL_UPDATE = "another compiled call had already changed variables in the same step"


class Kind(enum.Enum):
    NEXT_BATCH = enum.auto()  # the vote of `iterate`, which is a mark
    AGREE = enum.auto()  # a mark in a program with one model and no other marks, and otherwise a PAUSE
    PAUSE = enum.auto()  # it waits for the others and carries no weights, as a barrier does
    EXCHANGE = enum.auto()
    COMPILED_EXCHANGE = enum.auto()
    BEFORE_EXCHANGE = enum.auto()  # part of the forward pass
    LOCAL_UPDATE = enum.auto()  # a compiled call that changes variables and has no collective
    OTHER = enum.auto()


class Point(NamedTuple):
    kind: Kind
    name: str = ""
    identity: object = None  # the same for exchanges that come from one place and are about the same weights


class WholeSteps:
    """Is told of one thread's marks and points, in their order."""

    def __init__(self) -> None:
        self._has_step = self._has_marks = False  # the second does not count `agree`
        self._is_at_mark = False  # only pauses have come since the last one
        self._is_before_exchange = False  # no exchange has come since the last mark
        self._has_local_update = False  # since the last mark or exchange
        self._identities: set[object] = set()
        self._last: object = None
        self._repeats = False  # the last two exchanges were the same, and no two have ever taken turns
        self._takes_turns = False

    def pass_mark(self, is_step: bool = False) -> None:
        self._has_step |= is_step
        self._has_marks = True
        self._begin_step()

    def _begin_step(self) -> None:
        self._is_at_mark = self._is_before_exchange = True
        self._has_local_update = False

    def reach(self, point: Point) -> str:
        """Returns why the step may not be whole while the thread waits there. That is empty if it is shown to be."""
        if point.kind is Kind.NEXT_BATCH:
            self.pass_mark()
            return ""
        if point.kind is Kind.AGREE and not (self._has_marks or self._takes_turns):
            self._begin_step()
            return ""
        if point.kind in (Kind.AGREE, Kind.PAUSE) and self._is_at_mark:
            return ""
        self._is_at_mark = False
        self._has_local_update |= point.kind is Kind.LOCAL_UPDATE
        if point.kind is Kind.BEFORE_EXCHANGE:
            return self._doubt_of_order()
        if point.kind in (Kind.EXCHANGE, Kind.COMPILED_EXCHANGE):
            return self._reach_exchange(point)
        return f"it was in {point.name}, where nothing shows that no update was under way; {_REMEDY}"

    def _reach_exchange(self, point: Point) -> str:
        if point.identity != self._last and not self._takes_turns:
            self._takes_turns = point.identity in self._identities or len(self._identities) == _MOST_IDENTITIES
            self._identities.add(point.identity)
        self._repeats = point.identity == self._last and not self._takes_turns
        doubt = self._doubt_of_order()
        # An eager optimizer may apply the gradients through compiled calls, so those count only among their kind.
        if point.kind is Kind.COMPILED_EXCHANGE and self._has_local_update:
            doubt = doubt or _LOCAL_UPDATE
        self._last, self._is_before_exchange, self._has_local_update = point.identity, False, False
        return doubt

    def _doubt_of_order(self) -> str:
        if self._is_before_exchange or (self._repeats and not self._has_step):
            return ""
        return _LATER_EXCHANGE if self._has_step else _UNMARKED
