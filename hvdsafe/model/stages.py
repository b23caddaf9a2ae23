"""The stages of the leader, and how its steps wait.

The steps are generators. One that has to wait yields a `Wait` and is resumed once that is over, so none sleeps.
"""

from __future__ import annotations

import enum
from concurrent.futures import Future
from typing import Callable, Generator, NamedTuple, TypeVar

from hvdsafe.util import debug

T = TypeVar("T")
FILE_LIMIT = 3.0


class Stage(enum.Enum):
    WATCHING = "watching"
    ADVISING = "advising"  # warning, or answering the command line
    CONFIRMING = "confirming a suspicion"
    COLLECTING = "collecting evidence"
    RECHECKING = "checking that the job has not moved"
    REPORTING = "reporting"
    WRAPPING_UP = "wrapping up"
    ENDED = "ended"


class Wait(NamedTuple):
    until: float
    is_done: Callable[[], bool] = lambda: False  # ends it sooner


Steps = Generator[Wait, None, T]


class Pacer:
    """The stage that the leader is in, and the clock on which all its parts wait."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.now = clock
        self.stage = Stage.WATCHING

    def enter(self, stage: Stage) -> None:
        if stage is not self.stage:
            debug.log(f"the leader is {stage.value}")
        self.stage = stage

    def pause(self, seconds: float) -> Steps[None]:
        yield Wait(self.now() + seconds)

    def result_of(self, work: Future[T], seconds: float = FILE_LIMIT) -> Steps[T | None]:
        """Returns None if the work fails or is late: a hung file system or a blocked log must not keep the job from
        ending.
        """
        yield Wait(self.now() + seconds, work.done)
        return work.result() if work.done() and work.exception() is None else None
