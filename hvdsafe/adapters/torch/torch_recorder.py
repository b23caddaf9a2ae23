"""PyTorch's flight recorder, which tells which of the collectives that a rank has queued are finished.

Its status is cheap, and is read all the time. Its entries take the GIL for a tenth of a second or so, and are read only
once some collective has been unfinished for long. That is before any limit passes, so the findings and the recorder
itself outlive a rank that PyTorch aborts.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import operator
import os
import pickle
import re
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Dict, NamedTuple

from hvdsafe.adapters.torch import torch_starts
from hvdsafe.gpu.probe import probe
from hvdsafe.model.frames import file_and_line, is_users
from hvdsafe.model.state import LONGEST_ABORT, NEVER, Call, CallState, GpuQueue
from hvdsafe.record.writer import recorder
from hvdsafe.util import debug
from hvdsafe.util.text import pack_ranks, shorten

Entry = Dict[str, Any]

_NATIVE = "torch._C._distributed_c10d"
_SIZE_VARIABLES = ("TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE")
_ABORTING = ("1", "3")  # the values of TORCH_NCCL_ASYNC_ERROR_HANDLING that end the process
# These two keep the calls within the room that the flight record has for them.
_MOST_CALLS = 32
_LONGEST_MEMBERS = 500
_SHARE_OF_THE_GIL = 0.02  # with a very large recorder, the readings become rarer
_TRANSFER = re.compile(r"(send|recv) (\d+)(?:->|<-)(\d+)")
_DTYPES = {
    "Half": "float16", "Float": "float32", "Double": "float64", "Byte": "uint8", "Char": "int8", "Short": "int16",
    "Int": "int32", "Long": "int64",
}  # fmt: skip
# For each kind, the side on which all members must have the same number of elements.
_SHARED_SIDE = {
    "all_reduce": "input", "broadcast": "input", "reduce": "input", "reduce_scatter": "input", "all_gather": "output",
    "send": "input", "recv": "output",
}  # fmt: skip

_dumping = threading.Lock()


class Group(NamedTuple):
    label: str
    ranks: Sequence[int]
    timeout: float  # the entries keep the one that it was made with, which the program may have changed since
    created_at: int  # on the wall clock, in nanoseconds; an earlier group may have had the same name


def turn_on() -> None:
    """Has effect only before the first collective. From 2.11 on, it is on anyway."""
    version = tuple(map(int, re.findall(r"\d+", sys.modules["torch"].__version__)[:2]))
    is_set = any(name in os.environ for name in _SIZE_VARIABLES)
    if version < (2, 11) and hasattr(sys.modules[_NATIVE], "_dump_nccl_trace_json") and not is_set:
        os.environ[_SIZE_VARIABLES[version >= (2, 8)]] = "2000"


def _dump(backend: str, form: str = "", **what: bool) -> bytes:
    native = sys.modules[_NATIVE]
    if backend == torch_starts.TIMED_BACKEND:
        return bytes(getattr(native, f"_dump_nccl_trace{form}")(**what))
    named = {} if backend == "gloo" else {"backend": backend}
    return bytes(getattr(native, f"_dump_fr_trace{form}")(**what, **named))


def _has_watchdog() -> bool:
    """Without it nothing retires the entries, so they seem unfinished, and their events may have been freed."""
    return not torch_starts.is_on("BLOCKING_WAIT", default=False)


def _statuses(backend: str) -> list[tuple[int, bool]]:
    """Returns for each group the last finished number, and whether it has queued more. Empty if that is not known."""
    with debug.ignoring(AttributeError, KeyError, RuntimeError, TypeError):
        statuses = json.loads(_dump(backend, "_json", includeCollectives=False))["pg_status"].values()
        numbers = [(int(one["last_completed_collective"]), int(one["last_enqueued_collective"])) for one in statuses]
        return [(finished, queued != finished) for finished, queued in numbers] if _has_watchdog() else []
    return []


def keep(backend: str) -> bytes:
    """Leaves the whole recorder where the monitor finds it, and returns it."""
    if backend == torch_starts.TIMED_BACKEND and not _has_watchdog():
        return b""
    with _dumping, probe.beside_captures(), _without_lazy_imports():
        content = _dump(backend)
    recorder.note_backend_record(content)
    return content


@contextlib.contextmanager
def _without_lazy_imports() -> Iterator[None]:
    """To name its frames, the recorder asks for `torch._inductor`. Importing that takes seconds, and changes torch."""
    names, own_thread = vars(sys.modules["torch"]), threading.get_ident()
    original = names["__getattr__"]

    def look_up(name: str) -> Any:
        if threading.get_ident() == own_thread:
            raise AttributeError(name)
        return original(name)

    names["__getattr__"] = look_up
    try:
        yield
    finally:
        names["__getattr__"] = original


class QueueReader:
    """Follows one backend's recorder."""

    def __init__(self) -> None:
        self.backward_line = ""  # DDP and FSDP queue collectives from a thread that has no frames of the user's
        self.may_wait_longer = False  # the program has given some collective more time than its group has
        self._statuses: list[tuple[int, bool]] = []
        self._moved_at = self._due_at = NEVER
        self._queue = GpuQueue()

    def read(self, backend: str, groups: Mapping[str, Group], patience: float) -> GpuQueue:
        statuses, now = _statuses(backend), time.monotonic()
        if 0 <= now - self._queue.gives_up_at < LONGEST_ABORT:
            return self._queue  # the GPU now runs through aborted collectives, which proves nothing
        if statuses != self._statuses:
            self._statuses, self._moved_at, self._queue = statuses, now, GpuQueue()
            self._due_at = now + patience
        elif not any(is_open for _, is_open in statuses):
            self._queue = GpuQueue(is_drained=bool(statuses))
        elif now >= self._due_at and self._may_change():
            began = time.thread_time()
            with debug.ignoring(Exception):  # in a version that we do not know, nothing is known
                self._queue = self._read_entries(backend, groups)
            seconds = time.thread_time() - began
            debug.log(f"read the flight recorder in {seconds:.3f}s: {self._queue}")
            self._due_at = now + max(patience, seconds / _SHARE_OF_THE_GIL)
        return self._queue

    def _may_change(self) -> bool:
        """Returns whether the GPU may start a call while the status stays the same."""
        return not self._queue.is_drained and {call.state for call in self._queue.unfinished} != {CallState.RUNNING}

    def _read_entries(self, backend: str, groups: Mapping[str, Group]) -> GpuQueue:
        entries = [
            entry
            for entry in pickle.loads(keep(backend))["entries"]
            if entry["process_group"][0] in groups
            and entry["time_created_ns"] >= groups[entry["process_group"][0]].created_at
        ]
        pairs = telling_entries(entries)
        with probe.beside_captures():
            calls = tuple(call_of(entry, last, groups, self.backward_line) for entry, last in pairs)
        ends = [self._timeout_of(last, groups) for _, last in pairs if not _is_finished(last)]
        gives_up_at, timeout = min(ends, default=(math.inf, math.inf))
        aborts = torch_starts.setting("ASYNC_ERROR_HANDLING", "3") in _ABORTING
        if not aborts or self.may_wait_longer or math.isinf(timeout):
            return GpuQueue(calls, is_drained=not ends)
        return GpuQueue(calls, False, gives_up_at, timeout)

    def _timeout_of(self, entry: Entry, groups: Mapping[str, Group]) -> tuple[float, float]:
        """Returns when it passes, and its length."""
        limit = groups[entry["process_group"][0]].timeout
        queued_at: float = time.monotonic() - (time.time_ns() - entry["time_created_ns"]) / 1e9
        # That is by the wall clock, which may have been set since.
        return min(max(queued_at, self._moved_at - limit / 2), self._moved_at) + limit, limit


def _with_last_of_batch(entries: Sequence[Entry]) -> Iterator[tuple[Entry, Entry]]:
    """Up to 2.14, the calls of a batch share their numbers, and only the entry that closes it has a state."""

    def batch(entry: Entry) -> tuple[int, int, int]:
        return entry["pg_id"], entry["collective_seq_id"], entry["p2p_seq_id"]

    last = {batch(entry): entry for entry in entries}
    return ((entry, last[batch(entry)]) for entry in entries if not entry["profiling_name"].endswith(":coalesced"))


def _is_finished(entry: Entry) -> bool:
    return bool(entry["retired"] or entry["state"] == "completed")


def telling_entries(entries: Sequence[Entry]) -> list[tuple[Entry, Entry]]:
    """Returns the last finished entry and the oldest unfinished one of each group, each with the last of its batch."""
    finished: dict[tuple[str, str], tuple[Entry, Entry]] = {}
    unfinished: dict[tuple[str, str], tuple[Entry, Entry]] = {}
    for entry, last in _with_last_of_batch(entries):
        # Each direction between two ranks has an order of its own.
        key = (entry["process_group"][0], entry["profiling_name"] if entry["is_p2p"] else "")
        if _is_finished(last):
            finished[key] = (entry, last)
            unfinished.pop(key, None)  # a call that has raised an error is never retired
        else:
            unfinished.setdefault(key, (entry, last))
    return sorted([*unfinished.values(), *finished.values()][:_MOST_CALLS], key=lambda pair: pair[0]["record_id"])


def _state(entry: Entry) -> CallState:
    if _is_finished(entry):
        return CallState.FINISHED
    return {True: CallState.RUNNING, False: CallState.QUEUED, None: CallState.OPEN}[torch_starts.has_started(entry)]


def call_of(entry: Entry, last_of_batch: Entry, groups: Mapping[str, Group], backward_line: str) -> Call:
    group, state = groups[entry["process_group"][0]], _state(last_of_batch)
    members = pack_ranks(group.ranks)
    title = entry["profiling_name"].partition(":")[2]
    kind = _plain_kind(title.partition(" ")[0])
    side = _SHARED_SIDE.get(kind, "input")
    sizes = [] if kind == "barrier" else entry[f"{side}_sizes"]
    dtype = next((_DTYPES.get(name, name.lower()) for name in entry[f"{side}_dtypes"]), "")
    shape = ",".join(map(str, sizes[0])) if sizes else ""
    name = f"{kind} of {f'{len(sizes)} times ' if sizes[1:] else ''}{dtype}[{shape}]" if sizes else kind
    elements = (
        f"{sum(functools.reduce(operator.mul, size, 1) for size in sizes)} {dtype}"
        if sizes and kind in _SHARED_SIDE
        else ""
    )
    call = Call(
        group.label, members if len(members) <= _LONGEST_MEMBERS else "", entry["collective_seq_id"],
        shorten(name, 80), shorten(_line(entry, backward_line), 80), state,
        signature=f"{kind} {elements}", has_whole_signature=bool(elements) or kind == "barrier",
    )  # fmt: skip
    transfer = _TRANSFER.fullmatch(title)
    if transfer is None:
        return call._replace(number=0, has_whole_signature=False) if entry["is_p2p"] else call
    ends = [group.ranks[int(position)] for position in transfer.groups()[1:]]
    sender, receiver = ends if kind == "send" else ends[::-1]
    return call._replace(
        group=f"from rank {sender} to rank {receiver} in {group.label}",
        members=pack_ranks(ends),
        number=0,
        signature=elements,
    )


def _line(entry: Entry, backward_line: str) -> str:
    users = [frame for frame in entry["frames"] if is_users(frame["filename"])]
    may_be_in_backward = entry.get("thread_name", "pt_autograd").startswith("pt_autograd")  # 2.7 names no thread
    if not entry["frames"] or (may_be_in_backward and backward_line and not users):
        return backward_line
    frame = users[0] if users else entry["frames"][-1]
    return file_and_line(frame["filename"], frame["line"])


def _plain_kind(kind: str) -> str:
    """Returns one name for a collective's variants, such as all_gather for _allgather_base."""
    letters = kind.replace("_", "")
    known = ("barrier", "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce")
    return next((name for name in known if name.replace("_", "") in letters), kind)
