"""What is gathered from a rank once the job is in trouble. The fields' names are those of report.json."""

from __future__ import annotations

import dataclasses
import enum
from dataclasses import dataclass
from typing import NamedTuple, Optional, Tuple

MOST_THREADS = 32  # different stacks of one rank; any more are left out
OWN_THREAD_NAME = "of hvdsafe, which holds the GIL"
NATIVE_THREAD_NAME = "(started by native code)"  # such as by TensorFlow, to run a generator


class PythonFrame(NamedTuple):
    file: str
    line: int
    function: str


class NativeFrame(NamedTuple):
    symbol: str
    library: str


@dataclass(frozen=True)
class PythonThread:
    """Threads with the same frames are one entry. Frames run from the outermost to the innermost."""

    name: str
    main: bool
    count: int
    frames: Tuple[PythonFrame, ...]


@dataclass(frozen=True)
class NativeThread:
    name: str
    main: bool
    count: int
    frames: Tuple[NativeFrame, ...]


@dataclass(frozen=True)
class TracedThread:
    """As pystack gives it."""

    id: int
    name: str
    python: Tuple[PythonFrame, ...]
    native: Tuple[NativeFrame, ...]
    holds_the_gil: bool = False


@dataclass(frozen=True)
class Blocker:
    """What a thread sleeps on in the kernel."""

    thread: str  # "main", or the kernel's id
    target: str  # follows "waiting for"
    is_awaited: bool  # training is known to wait for that thread
    is_file: bool
    children: Tuple[int, ...] = ()  # the processes at the other end


@dataclass(frozen=True)
class Child:
    """Those with the same name and Python frames are one entry."""

    pid: int
    name: str
    count: int
    frames: Tuple[PythonFrame, ...]
    blocker: Optional[Blocker] = None
    is_stopped: bool = False


class ContextState(str, enum.Enum):
    IDLE = "idle"
    PENDING = "pending"
    BLOCKED = "blocked"  # the driver did not answer
    FAULT = "fault"  # a sticky error
    ERROR = "error"


class StreamState(str, enum.Enum):
    IDLE = "idle"
    PENDING = "pending"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Context:
    """The probe's finding on one CUDA context."""

    device: int
    state: ContextState
    compute: StreamState  # the framework's own stream
    error: str = ""
    pci: str = ""


@dataclass(frozen=True)
class Kernel:
    """One that runs or has faulted, according to a GPU core dump."""

    name: str
    device: int


@dataclass(frozen=True)
class MemoryHolder:
    pid: int
    mib: int
    name: str
    is_own: Optional[bool] = None  # whether it is the rank; in a container that is not always known


@dataclass(frozen=True)
class GpuSample:
    """NVML's figures. None is what NVML would not say."""

    pci: str
    uuid: Optional[str] = None
    name: Optional[str] = None
    index: Optional[int] = None
    use: Optional[int] = None
    memory_mib: Optional[Tuple[int, int]] = None  # used and total
    holders: Tuple[MemoryHolder, ...] = ()
    xids: Tuple[Tuple[int, str], ...] = ()  # each with its meaning
    ecc_errors: Optional[int] = None
    throttling: Tuple[str, ...] = ()
    lost: bool = False
    finishes_kernels: Optional[bool] = None  # of the rank's, as far as NVML tells processes apart
    one_of: Optional[int] = None  # how many the rank has opened, where it is not known which is its own


@dataclass(frozen=True)
class LastWords:
    quote: str  # the line of stderr that best explains a death
    gpu_fault: bool
    out_of_memory: bool
    tail: Tuple[str, ...]
    network_error: str = ""  # the first line in which a library reports one


class Event(NamedTuple):
    seconds_ago: float
    activity: str


class StepMark(NamedTuple):
    """The end of some steps. The previous mark is their beginning."""

    seconds_ago: float
    steps: int


class RescueOutcome(enum.Enum):
    SAVED = "saved"
    HALF_STEP = "half_step"  # saved, but some of an update may have been applied
    UNCONFIRMED = "unconfirmed"  # the function returned, and was not seen to write
    SKIPPED = "skipped"
    FAILED = "failed"


@dataclass(frozen=True)
class RescueAttempt:
    outcome: RescueOutcome
    detail: str = ""
    step: Optional[int] = None
    path: str = ""
    seconds: float = 0.0
    position: str = ""


class Unfinished(NamedTuple):
    """Work that the end of a rank would cut off."""

    what: str  # empty while it is too early to tell
    given_up: str = ""  # why the end waits for it no longer


@dataclass(frozen=True)
class Evidence:
    python: Tuple[PythonThread, ...] = ()
    native: Tuple[NativeThread, ...] = ()
    traceback: Tuple[PythonFrame, ...] = ()
    own_thread: Optional[PythonThread] = None  # one of hvdsafe's that holds the GIL, and so stops all others
    blockers: Tuple[Blocker, ...] = ()
    children: Tuple[Child, ...] = ()
    position: str = ""  # from a variable of TensorFlow's
    contexts: Tuple[Context, ...] = ()
    kernels: Tuple[Kernel, ...] = ()
    gpu_dump: str = ""  # its path
    backend_records: str = ""  # the folder in which the backend's own record of this rank's collectives is kept
    gpu: Optional[GpuSample] = None
    last_words: Optional[LastWords] = None
    events: Tuple[Event, ...] = ()
    step_marks: Tuple[StepMark, ...] = ()
    rescue: Optional[RescueAttempt] = None
    unfinished: Optional[Unfinished] = None
    missing: Tuple[str, ...] = ()  # what could not be had, and why

    @property
    def main_frames(self) -> tuple[PythonFrame, ...]:
        return next((thread.frames for thread in self.python if thread.main), ())

    def with_additions(self, later: Evidence) -> Evidence:
        """What is known already stands, except for Python stacks that lack the main thread."""
        added = {name: value for name, value in vars(later).items() if value and not getattr(self, name)}
        if later.main_frames and not self.main_frames:
            added["python"] = later.python
        added["missing"] = self.missing + later.missing
        return dataclasses.replace(self, **added)


NO_EVIDENCE = Evidence()
