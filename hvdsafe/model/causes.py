"""The table of causes: how each is worded, what evidence it needs, and whether a fresh start may cure it."""

from __future__ import annotations

import enum
from typing import NamedTuple

SAME_TRANSFER = "All ranks are inside the same transfer, and it does not finish."
KILLED = "killed"  # what `hvdsafe retry` calls a crash in which a rank was killed from outside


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
    NETWORK = "network"
    INIT_TIMEOUT = "init_timeout"
    EXIT_TIMEOUT = "exit_timeout"
    REQUESTED = "requested"
    MANUAL = "manual"
    UNKNOWN = "unknown"
    INTERRUPTED = "interrupted"  # ends what is left of the job, and is never reported


class Refinement(enum.Enum):
    """The evidence that may turn a cause into a better one."""

    NONE = enum.auto()
    GPUS_AND_STACKS = enum.auto()  # the cause only says that ranks do not move
    GPUS = enum.auto()  # a hung GPU or transfer holds some ranks in an earlier collective
    LAST_WORDS = enum.auto()  # a rank has ended
    UNHOOKED_WAITS = enum.auto()  # the ranks that seem to be slow may only be waiting


class Traits(NamedTuple):
    one_did: str = ""  # follows "Rank 3"
    several_did: str = ""  # follows "Ranks 3-4", where that differs
    advice: str = ""  # {host} stands for the culprits' hosts; `report/advice.py` words the other fields
    without_culprit: str = "The job does not move, and the evidence names no culprit."
    who_without_culprit: str = "undecided; suspects: "
    refinement: Refinement = Refinement.NONE
    probes_gpus: bool = False
    takes_native_stacks: bool = True
    is_hurried: bool = False  # a rank is dead, so the launcher is about to end the rest
    quotes_thread_error: bool = False
    is_curable: bool = False  # by `hvdsafe retry`
    points_to_host: bool = False  # so that `hvdsafe retry` leaves it out at once
    ends_under_warn: bool = False


TRAITS = {
    Cause.GPU_HANG: Traits(
        "is hung on the GPU",
        "are hung on the GPU",
        "look for Xid errors on {host}; a stalled transfer can look the same, and HVDSAFE_GPU_DUMP=1 tells them apart",
        points_to_host=True,
        refinement=Refinement.GPUS_AND_STACKS,
        probes_gpus=True,
        is_curable=True,
    ),
    Cause.GPU_ERROR: Traits(
        "hit a GPU error",
        advice="an earlier kernel or a degenerate batch is the likely cause, and the call that failed only found it; "
        "{to_find_the_kernel}",
        refinement=Refinement.LAST_WORDS,
        probes_gpus=True,
        takes_native_stacks=False,
        is_curable=True,
    ),
    Cause.INPUT_STALL: Traits(
        "gets no input",
        "get no input",
        "check the input pipeline and its storage on {host}: a blocked reader, or a filter that passes nothing",
        refinement=Refinement.GPUS_AND_STACKS,
        probes_gpus=True,
        quotes_thread_error=True,
        is_curable=True,
    ),
    Cause.STUCK: Traits(
        "is stuck",
        "are stuck",
        "read its stack below, to see what it waits for and why that never comes",
        refinement=Refinement.GPUS_AND_STACKS,
        probes_gpus=True,
        quotes_thread_error=True,
        is_curable=True,
    ),
    Cause.FROZEN: Traits(
        "is frozen",
        "are frozen",
        "find what stopped it on {host}: a signal, a debugger or a dead mount",
        points_to_host=True,
        is_curable=True,
    ),
    Cause.LATE: Traits(
        "is late",
        "are late",
        "if it needs that long, raise the limit; if not, look for an endless loop",
        quotes_thread_error=True,
        is_curable=True,
    ),
    Cause.MISMATCH: Traits(
        "is in a different collective than the rest",
        "are in a different collective than the rest",
        "make all ranks call the same collectives in the same order; look for a branch on the rank or on the data",
        without_culprit="The ranks are in different collectives.",
        refinement=Refinement.GPUS,
        probes_gpus=True,
    ),
    Cause.EXCEPTION: Traits(
        "raised an exception",
        advice="fix this error; any on other ranks follow from it",
        refinement=Refinement.LAST_WORDS,
        takes_native_stacks=False,
    ),
    Cause.CRASH: Traits(
        "crashed",
        advice="read the kernel's log (dmesg) on {host}, and the scheduler's log of the job",
        refinement=Refinement.LAST_WORDS,
        takes_native_stacks=False,
        is_hurried=True,
    ),
    Cause.EARLY_EXIT: Traits(
        "left while others still needed it",
        "left while others still needed them",
        "{to_stop_together}",
        refinement=Refinement.LAST_WORDS,
        takes_native_stacks=False,
        quotes_thread_error=True,
    ),
    Cause.UNREACHABLE: Traits(
        "is out of reach",
        "are out of reach",
        "check whether {host} is up, and its network",
        points_to_host=True,
        is_curable=True,
    ),
    Cause.NETWORK: Traits(
        advice="check the network and the links between the GPUs of {host}; a restart often helps",
        without_culprit="A transfer between the ranks does not finish.",
        who_without_culprit="no rank is to blame; the transfer is between ",
        refinement=Refinement.GPUS,
        probes_gpus=True,
        is_curable=True,
    ),
    Cause.INIT_TIMEOUT: Traits(
        "did not get through init",
        advice="look at what runs before init there; `hvdsafe doctor` under your launcher checks the network",
        without_culprit="The job did not get through init.",
        is_curable=True,
    ),
    Cause.EXIT_TIMEOUT: Traits(
        "did not finish exiting",
        advice="look for an exit handler or a non-daemon thread that blocks; for long silent work, raise exit_timeout",
        without_culprit="The job did not finish exiting.",
        refinement=Refinement.UNHOOKED_WAITS,
    ),
    Cause.REQUESTED: Traits(
        "called hvdsafe.abort",
        advice="the program ended itself for the reason above",
        takes_native_stacks=False,
        ends_under_warn=True,
    ),
    Cause.MANUAL: Traits(
        advice="restart from the last checkpoint",
        without_culprit="The job was making progress, and was ended with `hvdsafe abort`.",
        who_without_culprit="",
        is_curable=True,
    ),
    Cause.UNKNOWN: Traits(
        advice="compare the suspects' stacks below, and check the network between the hosts",
        refinement=Refinement.GPUS_AND_STACKS,
        probes_gpus=True,
        is_curable=True,
    ),
    Cause.INTERRUPTED: Traits(),
}
