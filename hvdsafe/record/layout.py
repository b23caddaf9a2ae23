"""Where things are in the flight record.

Counters are aligned 64-bit words with one writer each. Everything longer is a frame with a checksum, so that a reader
notices a half-written one without any lock.
"""

from __future__ import annotations

import math
import signal
import struct
import zlib
from typing import NamedTuple

from hvdsafe.model.state import Doing

# Make the rank write Python stacks without the GIL: those of up to 100 threads, and that of the thread that takes the
# signal. Launchers and schedulers use USR1 and USR2.
DUMP_ALL_SIGNAL = signal.SIGRTMAX - 5
DUMP_ONE_SIGNAL = signal.SIGRTMAX - 6

FILE_NAME = "hvdsafe-record"

# Traits of an activity.
COLLECTIVE = 1  # cannot finish without other ranks
REDUCES = 2  # averages or sums, as a training step does
FIRST_RUN = 4  # has never finished, so it may be compiling
NATIVE = 8  # the framework's own threads execute it
READS_INPUT = 16  # takes from a tf.data pipeline, and XLA compiles none of it
CHANGES_NO_VARIABLE = 32
LOOPS = 64  # so it may run several steps
BROADCASTS = 128

# Words of the header. Times are nanoseconds of the monotonic clock.
STEPS, MONITOR_TICKS, STEPPED_AT = range(3)
STAGE, EPOCH, OWN_STEP, OWN_STEPS_SEEN = range(3, 7)  # as the program's framework counts
PAUSED_AT, PAUSE = range(7, 9)  # when a framework may have begun to sleep, and for how long at most
GIVEN_STEP, BACKWARD_PASSES = range(9, 11)  # the first is one more than the global_step of step(), or 0
HEADER_SIZE = 128

# Each thread has a slot: these words, then the frame of its current activity. Slot 0 is the training thread's.
LOCAL_CALLS, COLLECTIVES, REDUCTIONS, BATCHES, FAILED_COLLECTIVES, VOTES_BEGUN, FAILED_CALLS = range(7)
FINISHED_AT, ENTERED_AT, THREAD = range(7, 10)
SLOT_WORDS_SIZE = 80
ACTIVITY_SIZE = 256
SLOT_SIZE = SLOT_WORDS_SIZE + ACTIVITY_SIZE
SLOTS = 128  # threads that find none free share the counters of the last, and do not show what they are in


class Cell(NamedTuple):
    offset: int
    size: int


class Section(NamedTuple):
    id: int
    name: str
    timeout: float
    thread: int  # the kernel's id of the one that opened it
    opened_at: int


class StepTime(NamedTuple):
    """In seconds. The five parts after `total` add up to it."""

    number: int
    total: float
    python: float  # outside every call that hvdsafe knows
    input: float
    compute: float  # in calls without collectives
    waiting: float  # in eager collectives and votes
    shared: float  # in compiled calls with collectives, which both work and wait
    shared_cpu: float  # the framework's CPU time during those
    generators: float  # in Python generators that feed tf.data
    functions: float  # in other Python that the framework calls


STEP_TIME = struct.Struct("<Q9d")
STEP_TIMES_KEPT = 32

NOTES = Cell(HEADER_SIZE + SLOTS * SLOT_SIZE, 4096)
SECTIONS = Cell(sum(NOTES), 1 << 16)
FACTS = Cell(sum(SECTIONS), 1 << 16)
MEMBERS = Cell(sum(FACTS), 1 << 19)  # fits any process set of the largest job; unused pages cost nothing
STEP_TIMES = Cell(sum(MEMBERS), 4096)
BACKEND_RECORD = Cell(sum(STEP_TIMES), 1 << 23)  # the backend's own record of collectives; written only in a stall
SIZE = sum(BACKEND_RECORD)

_FRAME_HEAD = struct.Struct("<II")
FRAME_OVERHEAD = _FRAME_HEAD.size
_ACTIVITY_HEAD = struct.Struct("<BBdQ")
_DOINGS = list(Doing)
MAX_NAME_BYTES = 200


def frame(payload: bytes) -> bytes:
    return _FRAME_HEAD.pack(zlib.crc32(payload), len(payload)) + payload


def frame_length(head: bytes) -> int:
    return FRAME_OVERHEAD + int(_FRAME_HEAD.unpack(head)[1])


def unframe(raw: bytes) -> bytes | None:
    """Returns the payload, or None if the frame is torn. Untouched memory is a valid empty frame."""
    checksum, length = _FRAME_HEAD.unpack_from(raw)
    payload = raw[FRAME_OVERHEAD : FRAME_OVERHEAD + length]
    return payload if len(payload) == length and zlib.crc32(payload) == checksum else None


class Activity:
    """What a thread is doing. It is encoded once, so that entering it is a single copy."""

    __slots__ = ("among", "counter", "doing", "encoded", "name", "timeout", "traits")

    def __init__(
        self, doing: Doing, name: str = "", traits: int = 0, timeout: float = math.inf, among: int = 0
    ) -> None:
        self.doing, self.name, self.traits, self.timeout = doing, name, traits, timeout
        self.among = among  # the key of a process set's members
        if doing is Doing.INPUT:
            self.counter = BATCHES
        else:
            self.counter = REDUCTIONS if traits & REDUCES else COLLECTIVES if traits & COLLECTIVE else LOCAL_CALLS
        head = _ACTIVITY_HEAD.pack(_DOINGS.index(doing), traits, timeout, among)
        self.encoded = frame(head + name.encode(errors="backslashreplace")[:MAX_NAME_BYTES]).ljust(ACTIVITY_SIZE)

    @classmethod
    def decode(cls, raw: bytes) -> Activity | None:
        payload = unframe(raw)
        if not payload:
            return None if payload is None else IDLE
        doing, traits, timeout, among = _ACTIVITY_HEAD.unpack_from(payload)
        name = payload[_ACTIVITY_HEAD.size :].decode(errors="ignore")
        return cls(_DOINGS[doing], name, traits, timeout, among)


IDLE = Activity(Doing.PYTHON)
