"""The outcome of a diagnosis."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from hvdsafe.model.causes import Cause
from hvdsafe.model.state import RankState


class Verdict(NamedTuple):
    cause: Cause
    culprits: tuple[int, ...]
    why: str
    suspects: tuple[int, ...] = ()  # where the evidence names no culprit
    final: bool = False  # it stands even if the job moves again
    status: int | None = None  # a rank's own exit status, to end the job with
    # Where the evidence says more than the cause's own wording. In the advice, {host} stands for the hosts.
    summary: str = ""
    advice: str = ""

    @property
    def named(self) -> tuple[int, ...]:
        """The culprits, or without any the suspects."""
        return self.culprits or self.suspects


class Spared(NamedTuple):
    """The decision not to end a job."""

    reason: str
    working: tuple[int, ...] = ()  # their work keeps it alive past its limit, which the user is told
    deadline: float = math.inf  # when to decide again at the latest
    to_examine: tuple[int, ...] = ()  # a deadline has passed, and their native code may compute or wait
    seconds_late: float = 0.0  # since that deadline


class Abort(NamedTuple):
    """What an `on_abort` callback is told."""

    cause: str
    culprits: tuple[int, ...]
    summary: str
    report: str | None  # the path of report.txt, on the host that wrote it


def ranks_of(states: Iterable[RankState]) -> tuple[int, ...]:
    return tuple(sorted(state.rank for state in states))
