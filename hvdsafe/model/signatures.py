"""What the core asks about threads, stacks and log lines. The adapters supply the patterns that answer it.

Each folder in `adapters/` may have a `signatures.py` with the tables `PATTERNS` and `TERMS`. They are found by that
name, so a new adapter needs no change here. They hold only data, since the monitor loads them.
"""

from __future__ import annotations

import enum
import functools
import importlib
import re
from pathlib import Path
from typing import Any


class Signature(enum.Enum):
    """A pattern is searched for anywhere in the text. Its ^ and $ match at each line."""

    # The names of threads.
    SERVICE_THREAD = enum.auto()  # what it does is never the program's work
    # The file names of native libraries.
    GPU_LIBRARY = enum.auto()
    NETWORK_LIBRARY = enum.auto()
    BLOCKING_LIBRARY = enum.auto()  # a main thread in it waits for other ranks, and no hook sees that
    # Native symbols, one on each line.
    GPU_CALL = enum.auto()
    GPU_WAIT = enum.auto()
    STREAM_WAIT = enum.auto()  # for one stream of a GPU, and not for all
    NETWORK_CALL = enum.auto()
    FILE_CALL = enum.auto()  # a network library's call that does the rank's own I/O
    FINALIZE_CALL = enum.auto()  # it waits for all ranks at exit
    SPIN_LOCK = enum.auto()
    IDLE_LOOP = enum.auto()
    RUNNING_OP = enum.auto()
    COLLECTIVE_OP = enum.auto()
    TRANSFER = enum.auto()  # it begins only once all ranks have asked for it
    PIPELINE_WAIT = enum.auto()
    QUEUE_WAIT = enum.auto()
    SHUFFLE_STAGE = enum.auto()
    FILTER_STAGE = enum.auto()
    # The names of GPU kernels.
    COLLECTIVE_KERNEL = enum.auto()
    # Python's files and functions.
    GENERATED_FILE = enum.auto()
    PYTHON_OP_FILE = enum.auto()  # through it, a framework calls Python from inside a step
    GENERATOR_FUNCTION = enum.auto()  # the same, for input
    LOADER_FILE = enum.auto()  # a main thread with such a frame is fetching a batch
    LOCK_FILE_POLL = enum.auto()  # its code polls until a lock file has gone
    BYSTANDER_FILE = enum.auto()  # a thread that runs only such code never calls a collective
    UNTIMED_WAIT_FILE = enum.auto()  # it waits for a group's collective with no timeout but the group's
    # Errors and the log.
    BACKEND_TIMEOUT = enum.auto()
    NETWORK_ERROR = enum.auto()
    SIZE_MISMATCH = enum.auto()  # a rank has received a message of another size than it expected
    RANK_OF_LINE = enum.auto()  # its group is the rank that has written the line
    STALL_NOTICE = enum.auto()
    STALL_HEADING = enum.auto()
    STALL_LINE = enum.auto()  # its groups are a rank, and the tensors that this rank owes
    SHUFFLE_COUNT = enum.auto()  # it changes while a shuffle buffer fills
    CRASH_NOISE = enum.auto()  # what follows a crash, and would crowd out the lines before it

    @property
    def pattern(self) -> re.Pattern[str]:
        return _compile(self)

    def is_in(self, text: str) -> bool:
        return bool(_compile(self).search(text))


class Term(enum.Enum):
    """What a report calls a thing that belongs to a vendor."""

    GPU_DRIVER = enum.auto()
    GPU_DUMP_VARIABLE = enum.auto()
    GPU_COLLECTIVES = enum.auto()
    BACKEND_RECORD_FOLDER = enum.auto()
    BACKEND_RECORD_READER = enum.auto()
    FINALIZE_CALL = enum.auto()
    FRAMEWORK_PAUSE = enum.auto()  # {seconds} stands for its length

    @property
    def text(self) -> str:
        return " or ".join(_look_up("TERMS", self))


@functools.lru_cache(maxsize=None)
def _compile(signature: Signature) -> re.Pattern[str]:
    return re.compile("|".join(_look_up("PATTERNS", signature)), re.MULTILINE)


def _look_up(table: str, key: enum.Enum) -> list[str]:
    tables = [getattr(module, table, {}) for module in load()]
    return [entries[key] for entries in tables if key in entries]


@functools.lru_cache(maxsize=None)
def load() -> list[Any]:
    """Imports the adapters' tables."""
    files = sorted(Path(__file__).parents[1].glob("adapters/*/signatures.py"))
    return [importlib.import_module(f"hvdsafe.adapters.{file.parent.name}.signatures") for file in files]
