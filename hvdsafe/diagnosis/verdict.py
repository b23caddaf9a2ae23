"""The outcome of a diagnosis."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NamedTuple

from hvdsafe.diagnosis.state import RankState


class Cause(str, enum.Enum):
    GPU_HANG = "gpu_hang"
    GPU_ERROR = "gpu_error"
    INPUT_STALL = "input_stall"
    STUCK = "stuck"
    FROZEN = "frozen"
    LATE = "late"
    MISMATCH = "mismatch"
    EXCEPTION = "exception"
    CRASH = "crash"
    EARLY_EXIT = "early_exit"
    UNREACHABLE = "unreachable"
    INIT_TIMEOUT = "init_timeout"
    EXIT_TIMEOUT = "exit_timeout"
    REQUESTED = "requested"
    UNKNOWN = "unknown"
    INTERRUPTED = "interrupted"  # ends what is left of the job, and is never reported


class Verdict(NamedTuple):
    cause: Cause
    culprits: tuple[int, ...]
    why: str
    suspects: tuple[int, ...] = ()  # where the evidence names no culprit
    final: bool = False  # it stands even if the job moves again
    status: int | None = None  # a rank's own exit status, to end the job with


def ranks_of(states: Iterable[RankState]) -> tuple[int, ...]:
    return tuple(sorted(state.rank for state in states))
