"""What ranks, monitors and the leader say to each other."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any, Dict, NamedTuple, Optional, Tuple

from hvdsafe.model.evidence import Context, GpuSample, PythonThread, RescueAttempt
from hvdsafe.model.samples import Awaited, PythonState
from hvdsafe.options import Options
from hvdsafe.util import codec

_KINDS: dict[str, type[Message]] = {}


class Message:
    def __init_subclass__(cls) -> None:
        _KINDS[cls.__name__] = cls


def pack(message: Message) -> list[Any]:
    return [type(message).__name__, codec.encode(message)]


def unpack(packed: Any) -> Message:
    """Raises Malformed."""
    if not isinstance(packed, list) or len(packed) != 2 or str(packed[0]) not in _KINDS:
        raise codec.Malformed("no message of a known kind")
    return codec.decode(_KINDS[packed[0]], packed[1])


# From a rank to its monitor.


class Descriptors(NamedTuple):
    """Open in both processes under the same numbers. None where the part is not in use."""

    record: int
    dump: int  # where the rank writes its stacks on a signal
    signals: int  # one byte for each signal that Python handles
    exit_switch: Optional[int]
    stderr_pipe: Optional[int]  # the reading end of the rank's stderr, where that passes through a relay
    stderr_copy: Optional[int]  # the relay's copy of it
    launcher_socket: Optional[int]  # its closing tells the launcher that the rank has died
    mailbox: Optional[int]  # holds the rank's connection to Open MPI's launcher
    hold_pipe: Optional[int]  # keeps the supervisor waiting


@dataclass(frozen=True)
class About:
    """What a report says of the job that does not come from its ranks' states."""

    time: str = ""
    name: str = ""  # of the experiment
    command: str = ""
    environment: Dict[str, str] = field(default_factory=dict)
    retry_mark: str = ""  # by which `hvdsafe retry` knows the report of its own attempt


class DumpPlaces(NamedTuple):
    """Of CUDA's core dumps. The first two are patterns, in which %p, %h and %t stand for the pid, host and time."""

    file: Optional[str]  # None if the dump goes to a command
    pipe: str
    own_folder: str  # temporary, and removed when the rank has gone


@dataclass(frozen=True)
class Configure(Message):
    options: Options  # with absolute paths
    about: About
    timings_file: Optional[str]
    dump_places: Optional[DumpPlaces] = None
    directory: str = "/"  # the job's working directory
    python_path: Optional[str] = None
    is_timeout_given: bool = True


@dataclass(frozen=True)
class Setup(Message):
    rank: int  # as far as the launcher says
    size: int
    owner: str  # the mark of the rank's descendants
    folder: str  # the job's folder until the monitors have met
    descriptors: Descriptors
    settings: Configure


@dataclass(frozen=True)
class Endpoint(Message):
    """The answer to Listen. Only a hub has a port."""

    public_key: str
    addresses: Tuple[str, ...] = ()
    port: Optional[int] = None
    is_everywhere: bool = False  # on all interfaces, so on loopback too


@dataclass(frozen=True)
class Listen(Message):
    """The rank's number is final. Hubs open their port."""

    rank: int
    size: int
    private_key: str  # in hexadecimal; it never leaves the rank and its monitor
    one_host: bool
    port: Optional[int] = None  # that of an earlier monitor, which the others know


class Hub(NamedTuple):
    rank: int
    host: str
    is_here: bool
    endpoint: Optional[Endpoint]


@dataclass(frozen=True)
class Connect(Message):
    job: str
    hubs: Tuple[Hub, ...]
    admitted: Tuple[str, ...] = ()  # the public keys of the monitors that report to this one


@dataclass(frozen=True)
class Look(Message):
    """Look at the record now, which orders one rank's failure before those that it sets off."""


@dataclass(frozen=True)
class TidyUp(Message):
    """The rank is exiting, and its end will kill the monitor. Close the job's files now."""


@dataclass(frozen=True)
class Retire(Message):
    pass


# From a monitor to its rank, each with its answer.


@dataclass(frozen=True)
class Ping(Message):
    """Its own answer."""


@dataclass(frozen=True)
class AskWaits(Message):
    """Threads go by the kernel's ids."""

    training_threads: Tuple[int, ...]
    active_threads: Tuple[int, ...]
    in_framework: bool


@dataclass(frozen=True)
class Waits(Message):
    threads: Tuple[PythonState, ...] = ()  # those of the active ones that are in Python code
    awaited: Awaited = Awaited()
    error: str = ""


@dataclass(frozen=True)
class AskStacks(Message):
    pass


@dataclass(frozen=True)
class Stacks(Message):
    threads: Tuple[PythonThread, ...]


@dataclass(frozen=True)
class KeepBackendRecord(Message):
    """Asks the rank to put its backend's own record of collectives into the flight record."""


@dataclass(frozen=True)
class AskStep(Message):
    pass


@dataclass(frozen=True)
class Step(Message):
    position: str  # empty if the program keeps no count that can be found


@dataclass(frozen=True)
class AskDevices(Message):
    pass


@dataclass(frozen=True)
class Devices(Message):
    pci_bus_ids: Tuple[str, ...]


@dataclass(frozen=True)
class AskProbe(Message):
    seconds: float


@dataclass(frozen=True)
class Probed(Message):
    contexts: Tuple[Context, ...]


@dataclass(frozen=True)
class Saved(Message):
    """The answer to Save."""

    attempt: RescueAttempt


# From a monitor to the NVML process, with the answer.


@dataclass(frozen=True)
class AskGpu(Message):
    rank_pid: int
    pci_bus_ids: Tuple[str, ...]  # the GPUs on which the rank has a context
    troubled: str  # the one on which the probe has found trouble, if any
    counts_idle_gpus: bool


@dataclass(frozen=True)
class GpuSampled(Message):
    sample: GpuSample
    idle_gpus: Optional[int]


# Between monitors, in both directions.


@dataclass(frozen=True, repr=False)
class Notify(Message):
    """The options that are secrets. They travel on the monitors' encrypted link, and never through the backend."""

    urls: Tuple[str, ...] = ()
    command: str = ""

    def completed_by(self, other: Notify) -> Notify:
        return Notify(self.urls or other.urls, self.command or other.command)


# From the leader to all monitors. The answer to each is Evidence, which may be empty.


@dataclass(frozen=True)
class Poll(Message):
    """Send a fresh state, without touching the rank."""


@dataclass(frozen=True)
class Measure(Message):
    """A short deadline has passed, so ask the rank what it waits for, even if its first warning is still far off."""


@dataclass(frozen=True)
class Examine(Message):
    """A deadline has passed, so find out whether the rank's native code computes or waits. Its state will say."""

    ranks: str  # packed
    seconds_late: float


class Depth(enum.Enum):
    # These two neither stop a rank nor touch its GPU, so they need no deadline.
    GLANCE = "a glance"  # at all ranks
    CLOSER_LOOK = "a closer look"  # at those that a warning names
    ALL_RANKS = "all ranks"  # cheap, and the same on ranks that do the same, so that the answers merge
    SUSPECTS = "suspects"  # and one rank of each group with the same stacks
    # The rest disturb the rank or take long, so they come only once a report is certain.
    STEP_COUNT = "the step count"
    BACKEND_RECORD = "the backend's record"
    MAIN_THREAD = "the main thread"
    RUNNING_KERNELS = "running kernels"
    FAULTED_KERNELS = "faulted kernels"
    DUMP_FILE = "the dump's file"


@dataclass(frozen=True)
class Collect(Message):
    depth: Depth
    patience: float  # how long to wait for what normally comes at once
    ranks: Optional[str] = None  # packed; None for all
    probes_gpus: bool = False
    takes_native_stacks: bool = False


@dataclass(frozen=True)
class Hold(Message):
    """ExitDelay for this long, and begin no further collective. The monitor passes this on to its rank."""

    seconds: float


@dataclass(frozen=True)
class Save(Message):
    """Have this one rank run its rescue function. The monitor passes this on to it."""

    rank: int
    cause: str
    culprits: Tuple[int, ...]
    summary: str
    report: Optional[str]
    patience: float  # for the rank to come to a standstill
    # A step that follows this many reductions, or more, is one that some rank has not begun, or has no input for.
    absent_after: float
    starved_after: float


@dataclass(frozen=True)
class WrapUp(Message):
    """Let the rank run its callbacks and flush its output. The monitor passes this on to it."""

    cause: str
    culprits: Tuple[int, ...]
    summary: str
    report: Optional[str]
    seconds: float
    headline: str = ""  # the report's first lines


@dataclass(frozen=True)
class AskUnfinished(Message):
    """Say whether the rank still has work that its end would cut off. The first such question begins the watch."""

    skipped: str  # the packed ranks that are not asked


@dataclass(frozen=True)
class Release(Message):
    """Nobody will ask about a rank that has ended, so its monitor may leave."""


@dataclass(frozen=True)
class End(Message):
    status: int
    is_abort: bool  # or else what is left of a job that was interrupted
    root_causes: str = ""  # packed: the launcher should see these end first
    misses_ranks: bool = False  # some have no monitor within reach, so only the launcher can end them
