"""What is known about one rank, in parts that each have one source. Times are on the clock of whoever holds it.

The fields' names are those of the ranks' files, where all parts share one object. `jobdir/snapshots.py` converts
the names of earlier releases.
"""

from __future__ import annotations

import enum
import math
import re
from typing import NamedTuple, Optional, Tuple

NEVER = -math.inf
LONGEST_ABORT = 90.0  # from a backend's timeout to the end of the rank; PyTorch gives its own dump up to 60 s
ENTERING_CALLS = "it is making calls"  # a reason that, unlike the others, does not show that the rank worked on
FINISHING_KERNELS = "its GPU is finishing kernels"


class Phase(enum.IntEnum):
    LOADING = 0  # before init
    INIT = 1
    RUNNING = 2
    EXITING = 3  # the main program is over; threads are joined and exit handlers run
    FINALIZING = 4  # Python is done; MPI_Finalize and destructors remain


class Doing(str, enum.Enum):
    PYTHON = "python"  # outside every call that hvdsafe knows
    CALL = "call"  # Session.run, a tf.function or a backward pass
    COLLECTIVE = "collective"  # an eager op of the backend's
    VOTE = "vote"  # a barrier or vote of hvdsafe's
    INPUT = "input"
    GPU_SYNC = "gpu_sync"
    SHUTDOWN = "shutdown"


class Waiting(str, enum.Enum):
    """What the work that a rank waits for is doing. `diagnosis/time_limits.py` gives each kind its limit."""

    DECLARED = "declared"  # it has a limit of its own
    BLOCKED = "blocked"  # it shows nothing, as is also the case just after any progress
    ADVANCING = "advancing"
    OPAQUE = "opaque"
    POLLING = "polling"  # opaque, and the rank may only be waiting for another in a way that hvdsafe cannot see


class Held(str, enum.Enum):
    NO = ""
    STOPPED = "stopped"
    DISK_SLEEP = "disk sleep"


class Failure(str, enum.Enum):
    NONE = ""
    EXCEPTION = "exception"
    PEER_ERROR = "echo"  # an exception that only says that another rank has gone
    INTERRUPT = "interrupt"
    REQUESTED = "requested"
    GPU_FAULT = "gpu_fault"
    MISMATCH = "mismatch"


class Loop(str, enum.Enum):
    """Whose loop runs the steps. Advice on how to change it depends on that."""

    OWN = ""
    FIT = "fit"  # that of Keras
    CONFIGURED = "configured"  # that of a toolkit which the user only configures
    TRAINER = "trainer"  # that of a library on top of PyTorch


class Work(NamedTuple):
    """What the rank is in."""

    doing: Doing = Doing.PYTHON
    name: str = ""
    collective: bool = False  # it cannot finish without other ranks
    background: bool = False  # it is not the training thread that does it
    among: str = ""  # the packed ranks of a process set; empty for all
    since: float = NEVER  # when its monitor saw that
    since_lag: float = 0.0  # how much earlier it began
    section: str = ""


class Spread(NamedTuple):
    """A median, and the bounds within which chance may have moved it."""

    low: float
    usual: float
    high: float


class Split(NamedTuple):
    """Where the time of the rank's recent steps went. The parts are medians, in seconds; see `StepTime`."""

    total: Spread
    outside: Spread  # of collectives, and of the calls that have them
    shared_cpu: Spread
    called_back: Spread  # in Python that the framework calls
    python: float
    input: float
    compute: float
    shared: float
    generators: float
    cores_used: float  # usually, by the threads that are not Horovod's or hvdsafe's
    cores_lacking: float  # how many of those were ready to run and had no core
    gpu_share: Optional[float]


class Pace(NamedTuple):
    """How far the rank has come, and when it last moved."""

    starting: bool = False  # no collective has finished yet
    step: int = 0
    counts_calls: bool = False  # `step` does, since the program marks no steps
    position: str = ""  # in the program's own numbers, such as "epoch 3, step 50"
    loop: Loop = Loop.OWN
    step_time: float = 0.0
    notes: str = ""
    is_warm: bool = False  # a training step has finished
    reductions: int = 0  # finished, on all threads
    votes: int = 0  # barriers and votes of all ranks that it has begun
    progress_at: float = NEVER  # when its monitor saw that
    progress_lag: float = 0.0  # how much earlier it was made
    synced_at: float = NEVER  # when it last finished a collective
    phase_at: float = NEVER  # when its phase began
    raised_at: float = NEVER  # when a call with a collective last ended in an error
    wait_share: float = 0.0  # of recent time, spent in collectives
    retrying: bool = False  # its collectives fail, and it goes on
    split: Optional[Split] = None  # while it is stepping
    lone_step: Optional[Spread] = None  # the seconds of a step, while it may take them without waiting for the others
    backward_passes: int = 0  # begun

    @property
    def other_notes(self) -> str:
        """Its notes without the one that is shown as its position."""
        return re.sub(r"(^|, )global_step=\d+(?=, |$)", "", self.notes).lstrip(", ") if self.position else self.notes


class Liveness(NamedTuple):
    """The monitor's verdict on what its rank does between two moments of progress."""

    waiting: Waiting = Waiting.BLOCKED
    waiting_since: float = NEVER  # from when the limit of that kind runs
    reason: str = ""  # the last work that was seen since its last progress, in words
    alive_at: float = NEVER  # when that was
    spins: bool = False  # native code that it waits for uses the CPU, and may compute or wait
    examined_at: float = NEVER
    has_endless_input: bool = False  # that is what the examination found
    failed_sensor: str = ""


class Limit(NamedTuple):
    """The limits that apply to the rank right now."""

    allowance: float = math.inf  # how long it may show nothing
    allowance_reason: str = "timeout"
    is_learned: bool = False
    pause: float = 0.0  # for which its framework may now sleep; no limit is shorter
    excused_at: float = NEVER  # when it was last in a section with a limit of its own
    excused_until: float = NEVER  # when that limit runs out
    has_section: bool = False  # on any thread
    overdue: str = ""  # the hard deadline that it has passed
    gpu_is_overdue: bool = False  # that deadline is one of cuda_synchronize
    is_init_optional: bool = False  # the program may do all its work without a backend
    rescue_seconds: float = 0.0  # what its rescue function gets; 0 if it has none


class Process(NamedTuple):
    """What the kernel says, and how the rank is ending."""

    held: Held = Held.NO
    stopped_at: float = NEVER
    signalled_at: float = NEVER  # when one of ASKED_TO_END last reached a Python handler
    signalled_step: int = 0
    left_at: float = NEVER  # when it began to shut its backend down
    died_at: float = NEVER
    status: Optional[int] = None  # its exit status, or minus the signal; while it lives, what it gave to sys.exit
    oom_killed: bool = False
    is_saving: bool = False  # its rescue function is running
    is_stopping: bool = False  # its stop_signal has arrived
    is_unwatched: bool = False  # it has said that it goes on without a monitor
    has_monitor_left: bool = False  # this is the last state that its monitor sent


class Trouble(NamedTuple):
    failure: Failure = Failure.NONE
    failure_text: str = ""
    failed_at: float = NEVER
    thread_error: str = ""
    last_error: str = ""  # that has left a framework's call since the last training step
    failed_call: str = ""  # the name of that call
    timeout_logged_at: float = NEVER  # when its log last said that the backend's own timeout has passed


class Inspector(NamedTuple):
    """Rank 0 only: the latest warning of Horovod's stall inspector."""

    stall: Tuple[Tuple[str, str], ...] = ()  # pairs of packed ranks and the tensors they owe
    stall_at: float = NEVER


class Count(NamedTuple):
    """All members of a group begin its collectives in the same order, so these numbers tell who is behind."""

    group: str
    begun: int
    is_awaited: bool = False  # the rank waits in a call to this group


class Groups(NamedTuple):
    """The rank's process groups, where the backend has such."""

    counts: Tuple[Count, ...] = ()  # only while they stand still, since ranks are looked at at different moments
    is_queued: bool = False  # collectives are queued on the GPU, and the program goes on before they have finished
    wait_limit: float = math.inf  # after this long, the backend itself gives up on a collective
    longest_wait_limit: float = 0.0  # the same, in the most patient group
    changed_at_last_read: bool = False  # it stays so while the rank holds the GIL, which the next read needs
    has_open_calls: bool = False  # the program has begun asynchronous collectives, and not yet waited for them


class CallState(str, enum.Enum):
    FINISHED = "finished"
    RUNNING = "running"  # the GPU has reached it, and waits in it for the other members
    QUEUED = "queued"  # the GPU is still at earlier work
    OPEN = "open"  # one of those two


class Call(NamedTuple):
    """A collective, or a transfer between two ranks, that the program has queued on its GPU."""

    group: str  # for a transfer, its direction
    members: str  # packed; empty for a group with too many gaps to list
    number: int  # in its group; 0 for a transfer
    name: str  # with its sizes and type
    line: str  # of the program
    state: CallState
    signature: str = ""  # it is the same on all members, unless they disagree
    has_whole_signature: bool = False  # members that have the same one cannot disagree in their sizes

    @property
    def text(self) -> str:
        place = f"(collective {self.number} of {self.group})" if self.number else self.group
        return f"{self.name} {place}" + (f" at {self.line}" if self.line else "")


class GpuQueue(NamedTuple):
    """How far the GPU has come with the collectives that the program has queued, where the backend tells that."""

    calls: Tuple[Call, ...] = ()  # in a stall, the last finished one and the oldest unfinished one of each group
    is_drained: bool = False  # all have finished
    gives_up_at: float = NEVER  # when the backend will abort the rank for an unfinished one
    gives_up_after: float = math.inf  # the timeout of that one's group

    def having(self, *states: CallState) -> list[Call]:
        return [call for call in self.calls if call.state in states]

    @property
    def unfinished(self) -> list[Call]:
        return [call for call in self.calls if call.state is not CallState.FINISHED]

    @property
    def is_at_own_work(self) -> bool:
        """The GPU has collectives ahead of it, and is in none of them."""
        return {call.state for call in self.unfinished} == {CallState.QUEUED}


class Device(NamedTuple):
    gpu: str = ""
    gpu_use: Optional[int] = None
    gpu_idle_siblings: int = 0
    gpu_advice: str = ""
    gpu_throttling: Tuple[str, ...] = ()


class RankState(NamedTuple):
    rank: int
    host: str = ""
    pid: int = 0
    seen_at: float = NEVER  # when its monitor last looked
    phase: Phase = Phase.RUNNING
    work: Work = Work()
    pace: Pace = Pace()
    limit: Limit = Limit()
    process: Process = Process()
    trouble: Trouble = Trouble()
    inspector: Inspector = Inspector()
    device: Device = Device()
    liveness: Liveness = Liveness()
    groups: Groups = Groups()
    queue: GpuQueue = GpuQueue()

    @property
    def active_at(self) -> float:
        return max(self.pace.progress_at, self.liveness.alive_at, self.limit.excused_at)

    @property
    def stalled_since(self) -> float:
        """The time of its last progress, or of the end of the last section that had a limit of its own."""
        return max(self.pace.progress_at, self.pace.phase_at, self.limit.excused_at)

    @property
    def dead(self) -> bool:
        return self.process.died_at > NEVER

    @property
    def stopped(self) -> bool:
        return self.process.held is Held.STOPPED

    @property
    def failed(self) -> bool:
        return self.trouble.failure is not Failure.NONE

    @property
    def finished(self) -> bool:
        """It will take part in no further collective."""
        return self.dead or self.process.left_at > NEVER or self.phase is Phase.FINALIZING


class Limits(NamedTuple):
    """Those of the whole job."""

    timeout: float = 600.0
    busy_timeout: float = 7200.0
    exit_timeout: float = 300.0
    silence: float = 5.0  # a monitor unheard for this long is out of reach
    warn_after: float = 60.0
