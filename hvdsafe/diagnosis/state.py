"""What is known about one rank. All times are on the clock of whoever holds the state."""

from __future__ import annotations

import math
from typing import NamedTuple

from hvdsafe.record.layout import Doing, Phase

NEVER = -math.inf


class RankState(NamedTuple):
    rank: int
    host: str = ""
    pid: int = 0
    seen_at: float = NEVER  # when its monitor last looked
    phase: Phase = Phase.RUNNING
    starting: bool = False  # no collective has finished yet

    doing: Doing = Doing.PYTHON
    name: str = ""
    collective: bool = False  # what it does cannot finish without other ranks
    background: bool = False  # it is not the training thread that does it
    among: str = ""  # the packed ranks of a process set; empty for all
    since: float = NEVER
    section: str = ""
    step: int = 0
    step_time: float = 0.0
    notes: str = ""
    votes: int = 0  # barriers and votes of all ranks that it has begun

    progress_at: float = NEVER
    alive_at: float = NEVER
    life: str = ""  # the sign of life seen then
    synced_at: float = NEVER  # when it last finished a collective
    excused_at: float = NEVER  # when it was last in a section with a limit of its own
    allowance: float = math.inf  # how long it may show nothing
    allowance_reason: str = "timeout"
    overdue: str = ""  # the hard deadline that it has passed
    held: str = ""  # "stopped" or "disk sleep"
    stopped_at: float = NEVER
    wait_share: float = 0.0  # of recent time, spent in collectives

    failure: str = ""  # one of the constants below
    failure_text: str = ""
    failed_at: float = NEVER
    thread_error: str = ""
    retrying: bool = False  # its collectives fail, and it goes on
    signalled_at: float = NEVER  # SIGINT, SIGTERM or SIGHUP reached a Python handler
    left_at: float = NEVER  # when it began to shut Horovod down
    died_at: float = NEVER
    status: int | None = None  # its exit status, or minus the signal; while it lives, what it gave to sys.exit
    oom_killed: bool = False

    # Rank 0 only: the latest warning of Horovod's stall inspector, as pairs of packed ranks and the tensors they owe.
    stall: tuple[tuple[str, str], ...] = ()
    stall_at: float = NEVER

    gpu: str = ""
    gpu_use: int | None = None
    gpu_idle_siblings: int = 0
    gpu_advice: str = ""

    @property
    def active_at(self) -> float:
        return max(self.progress_at, self.alive_at, self.excused_at)

    @property
    def dead(self) -> bool:
        return self.died_at > NEVER

    @property
    def finished(self) -> bool:
        """It will take part in no further collective."""
        return self.dead or self.left_at > NEVER or self.phase is Phase.FINALIZING


TIME_FIELDS = tuple(name for name in RankState._fields if name.endswith("_at") or name == "since")

EXCEPTION = "exception"
ECHO = "echo"  # an exception that only says that another rank has gone
INTERRUPT = "interrupt"
REQUESTED = "requested"
GPU_FAULT = "gpu_fault"
MISMATCH = "mismatch"


class Limits(NamedTuple):
    timeout: float = 600.0
    busy_timeout: float = 7200.0
    exit_timeout: float = 300.0
    silence: float = 5.0  # a monitor unheard for this long is out of reach
