"""What the threads and children of a rank do while it makes no progress."""

from __future__ import annotations

import enum
from typing import NamedTuple, Optional, Tuple

from hvdsafe.model.evidence import Context, TracedThread


class Kind(enum.Enum):
    PYTHON = "thread"
    NATIVE = "native thread"  # unknown to Python
    CHILD = "child process"  # together with its own descendants


class Sleep(enum.Enum):
    """What the kernel keeps a thread waiting for."""

    UNKNOWN = enum.auto()  # also while it runs
    LOCK = enum.auto()
    TIMER = enum.auto()
    POLL = enum.auto()  # any of several descriptors, or a timer
    SOCKET = enum.auto()
    CHILD = enum.auto()  # its end, or a pipe


class Counters(NamedTuple):
    """Those of sockets and memory are kept for each process, so all threads of the rank show the same."""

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
    storage_read: float = 0  # past the page cache
    storage_written: float = 0
    sent: float = 0  # over TCP, in large segments
    received: float = 0
    memory: float = 0  # the most that it has held

    def since(self, earlier: Counters) -> Counters:
        return Counters(*(max(now - then, 0) for now, then in zip(self, earlier)))

    def plus(self, other: Counters) -> Counters:
        return Counters(*(own + theirs for own, theirs in zip(self, other)))


class Use(NamedTuple):
    cpu: float = 0.0
    bytes: float = 0.0


class Worker(NamedTuple):
    """A thread or child between two looks."""

    id: int
    kind: Kind
    name: str = ""
    done: Counters = Counters()  # since the last look
    done_in_stall: Counters = Counters()  # since the first
    habit: Use = Use()  # a second, from its start until it was first seen in this stall
    excess: Use = Use()  # what it has lately used beyond its habit, from the last finding
    sleep: Sleep = Sleep.UNKNOWN
    started_by: int = 0  # for a child, the thread
    family: Tuple[int, ...] = ()  # for a child, it and its descendants, such as the workers of a fork server
    is_training: bool = False
    is_new: bool = False  # it was started after the last progress
    is_newborn: bool = False  # and even after the last look
    is_daemon: bool = False
    ran_python: bool = False  # it has got on in Python code since the last look
    waits_for_ranks: bool = False  # its line of Python code names a blocking call of mpi4py's


class Trail(NamedTuple):
    """Where the waits of the training threads lead, as far as Python shows it. The numbers are the kernel's ids."""

    awaited: Tuple[int, ...] = ()
    possible: Tuple[int, ...] = ()  # one of these may be awaited
    ends_in_python: bool = False  # all awaited threads are in one of Python's own waits, and none in native code
    is_changing: bool = False  # it leads to a thread that has not yet begun, or has just ended


class Examination(NamedTuple):
    """What is found by touching the rank, which is done only once a deadline has passed."""

    contexts: Tuple[Context, ...] = ()
    stacks: Tuple[Tuple[TracedThread, ...], ...] = ()  # taken some time apart; none without ptrace


class Scene(NamedTuple):
    """A rank between two looks, without hvdsafe's own threads and those that the backend started in init."""

    seconds: float
    workers: Tuple[Worker, ...] = ()
    trail: Trail = Trail()
    awaits_another: bool = False  # the trail has a new end, so workers may come and go between two looks
    in_framework: bool = False  # the training thread is in a call that the framework's threads execute
    reads_input: bool = False  # that call takes from a tf.data pipeline, and XLA compiles none of it
    is_first_run: bool = False
    signals: int = 0  # that the rank has handled
    shuffle_buffer_grew: bool = False
    failed_sensor: str = ""
    examination: Optional[Examination] = None
