"""What the monitor measures of a rank's threads and children while the rank makes no progress."""

from __future__ import annotations

import enum
from typing import NamedTuple, Tuple

from hvdsafe.model.evidence import Context, TracedThread


class Kind(enum.Enum):
    PYTHON = "thread"
    NATIVE = "native thread"  # unknown to Python, or Python has not been asked yet
    CHILD = "child process"  # together with its own descendants
    SERVER = "server process"  # the same, for a process at the other end of a socket that is not the rank's


class Sleep(enum.Enum):
    """What the kernel keeps a thread waiting for."""

    UNKNOWN = "unknown"  # also while it runs
    LOCK = "lock"
    TIMER = "timer"
    POLL = "poll"  # any of several descriptors, or a timer
    SOCKET = "socket"
    CHILD = "child"  # its end, or a pipe


class Sensor(enum.Enum):
    """A source that some kernels and sandboxes lack. Each value says what cannot be seen without it."""

    IO = "the bytes of files (/proc/PID/io)"
    SOCKETS = "the bytes of sockets (sock_diag)"
    SLEEPS = "what a thread sleeps on (/proc/PID/wchan and /proc/PID/syscall)"


class Counters(NamedTuple):
    cpu: float = 0.0
    runnable: float = 0.0  # `cpu`, and the wait for a free core
    user_ticks: float = 0
    system_ticks: float = 0
    wakeups: float = 0
    page_faults: float = 0
    read: float = 0
    read_calls: float = 0
    written: float = 0
    write_calls: float = 0
    storage_read: float = 0  # past the page cache, also through a memory map
    storage_written: float = 0
    # The kernel keeps the rest for each process, so all threads of the rank show the same.
    sent: float = 0  # over TCP, in large segments
    received: float = 0
    messages: float = 0  # TCP segments of any size
    log_growth: float = 0  # of stdout, stderr and other logs, where they are files
    file_growth: float = 0  # of all other open files
    memory: float = 0  # the most that it has held

    def since(self, earlier: Counters) -> Counters:
        return Counters(*(max(now - then, 0) for now, then in zip(self, earlier)))

    def plus(self, other: Counters) -> Counters:
        return Counters(*(own + theirs for own, theirs in zip(self, other)))


class Use(NamedTuple):
    cpu: float = 0.0
    bytes: float = 0.0


class PythonState(NamedTuple):
    """What the rank says of one of its Python threads."""

    id: int = 0
    name: str = ""
    is_daemon: bool = False
    has_moved: bool = False  # in Python code, since it was last asked about
    is_in_loop: bool = False  # its innermost function is
    waits_for_ranks: bool = False  # its line names a blocking call that no hook sees


class Worker(NamedTuple):
    """A thread or process between two samples."""

    id: int
    kind: Kind
    name: str = ""
    done: Counters = Counters()  # since the last sample
    done_in_stall: Counters = Counters()  # since the first
    usual: Use = Use()  # a second, from its start until it was first seen in this stall
    sleep: Sleep = Sleep.UNKNOWN
    python: PythonState = PythonState()
    started_by: int = 0  # for a child, the thread
    family: Tuple[int, ...] = ()  # for a process, it and its descendants, such as the workers of a fork server
    is_training: bool = False
    is_new: bool = False  # it was started after the last progress
    is_newborn: bool = False  # and even after the last sample
    is_peer: bool = False  # it has the other end of a socket on which an awaited thread sleeps
    got_messages: bool = False  # on the TCP socket on which it sleeps
    has_silent_socket: bool = False  # that socket has moved no byte since the last sample


class Awaited(NamedTuple):
    """Whom the training threads wait for, as far as Python's stacks show it. The numbers are the kernel's ids."""

    ids: Tuple[int, ...] = ()
    possible: Tuple[int, ...] = ()  # one of these may be awaited
    is_python_wait: bool = False  # all awaited threads are in one of Python's own waits, and none in native code
    is_changing: bool = False  # a wait is for a thread that has not yet begun, or has just ended


class Examination(NamedTuple):
    """What is found by touching the rank, which is done only once a deadline has passed."""

    contexts: Tuple[Context, ...] = ()
    stacks: Tuple[Tuple[TracedThread, ...], ...] = ()  # taken some time apart; none without ptrace


class Sample(NamedTuple):
    """A rank during some seconds, without hvdsafe's own threads and those that the backend started in init."""

    seconds: float
    workers: Tuple[Worker, ...] = ()
    awaited: Awaited = Awaited()
    awaits_another: bool = False  # than at the last sample, so workers may come and go between two
    awaits_remote: bool = False  # an awaited thread sleeps on a socket whose other end cannot be seen
    in_framework: bool = False  # the training thread is in a call that the framework's threads execute
    reads_input: bool = False  # that call takes from an input pipeline, and none of it is compiled
    is_first_run: bool = False
    was_interrupted: bool = False  # by a signal or a tracer, which wake the training thread without ending its wait
    shuffle_buffer_grew: bool = False
    missing: Tuple[Sensor, ...] = ()
    error: str = ""  # that kept the sample from being taken in full
