"""Reads from PyTorch's process groups how many collectives each has begun, whoever has issued them.

Nothing here keeps a group alive: PyTorch closes its connections only when the last reference goes.
"""

from __future__ import annotations

import collections
import math
import sys
import threading
import time
from collections.abc import Iterator, Sequence, Sized
from concurrent.futures import Future
from typing import Any, Callable, NamedTuple

from hvdsafe.adapters.torch import torch_recorder, torch_starts
from hvdsafe.model.state import Count, Doing, GpuQueue, Groups
from hvdsafe.options import Options
from hvdsafe.record import layout
from hvdsafe.record.layout import Activity
from hvdsafe.record.writer import recorder
from hvdsafe.util import debug, threads
from hvdsafe.util.text import pack_ranks, shorten

C10D = "torch.distributed.distributed_c10d"
_HOST_BACKEND = "gloo"
_UNSEEN = Activity(Doing.CALL, "a collective from native code")
_MOST_GROUPS = 200


def name_and_ranks(group: Any) -> tuple[str, Sequence[int]]:
    """The name is the same on all members. Raises KeyError for a group that `torch.distributed` did not make."""
    world = sys.modules[C10D]._world
    return world.pg_names[group], sorted(world.pg_group_ranks[group])


def is_default(group: Any) -> bool:
    return group is sys.modules[C10D]._world.default_pg


def _backends_of(group: Any) -> dict[str, Any]:
    # One group may have Gloo for the CPU and NCCL for the GPU, each with its own count.
    backends = (group._get_backend(device) for device in group._device_types)
    return {backend.name(): backend for backend in backends}


def sequence_numbers(group: Any) -> dict[str, int]:
    with debug.ignoring(AttributeError, RuntimeError):  # a backend that keeps none
        return {kind: backend._get_sequence_number_for_group() for kind, backend in _backends_of(group).items()}
    return {}


class GroupReader:
    """Has a thread of its own, since the training thread is in native code when the counts matter."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # held while it may have a reference to a group
        # By the group's name and kind of backend: what PyTorch has counted that not all members take part in.
        self.uncounted: collections.Counter[tuple[str, str]] = collections.Counter()
        self.queue = torch_recorder.QueueReader()
        self._awaited_group: Callable[[], str | None] = lambda: None
        self._open_calls: Sized = ()
        self._created_at: dict[str, int] = {}
        self._queuing_backend = ""
        self._queuing_groups: dict[str, torch_recorder.Group] = {}
        self._has_let_go = False
        self._stopping = threading.Event()
        self._reading: Future[None] | None = None

    def start(self, options: Options, awaited_group: Callable[[], str | None], open_calls: Sized) -> None:
        self._options, self._awaited_group, self._has_let_go = options, awaited_group, False
        self._open_calls = open_calls
        for group in _groups():
            self._prepare(group)
        if self._reading is None or self._reading.done():
            self._stopping = threading.Event()
            self._reading = threads.start("groups", self._keep_reading)

    def note_new_group(self, name: str, group: Any) -> None:
        self._created_at[name] = time.time_ns()
        torch_starts.forget(name)
        self._prepare(group)

    @staticmethod
    def _prepare(group: Any) -> None:
        with debug.ignoring(AttributeError, RuntimeError):  # a version that cannot
            torch_starts.note_starts(group, _backends_of(group))

    def let_go_of_groups(self) -> None:
        """Leaves the final counts in the record. The queue is still followed, since destroying a group waits for it."""
        if self._reading is not None:
            self._read_groups()
        self._has_let_go = True
        self.uncounted.clear()

    def stop(self) -> None:
        reading, self._reading = self._reading, None
        if reading is not None:
            self._stopping.set()
            threads.finishes(reading, 5.0)
            recorder.note_facts(queue=GpuQueue())
            self.queue = torch_recorder.QueueReader()

    def keep_flight_recorder(self) -> None:
        torch_recorder.keep(self._queuing_backend or _HOST_BACKEND)

    def _keep_reading(self) -> None:
        stopping, entered_at = self._stopping, 0
        recorder.note_facts(own_threads=(*recorder.facts.own_threads, threads.own_native_id()))
        self._read_groups()
        while not stopping.wait(min(self._options.count_period, recorder.facts.groups.wait_limit / 20)):
            groups, entered_before, entered_at = self._read_groups(), entered_at, recorder.total(layout.ENTERED_AT)
            if entered_at == entered_before and groups.changed_at_last_read and not self._has_let_go:
                # No hook has run, so these come from compiled code.
                slot = recorder.thread.slot
                slot.finish(slot.enter(_UNSEEN))
                entered_at = recorder.total(layout.ENTERED_AT)
            if groups.is_queued:
                self._read_queue(patience=min(self._options.shortest_limit, groups.wait_limit) / 4)

    def _read_queue(self, patience: float) -> None:
        queue = self.queue.read(self._queuing_backend, self._queuing_groups, patience)
        if queue != recorder.facts.queue:
            recorder.note_facts(queue=queue)

    def _read_groups(self) -> Groups:
        counts, limits, kinds, awaited, queuing = [], [], [], self._awaited_group(), {}
        with self.lock:
            if self._has_let_go:
                return recorder.facts.groups
            with debug.ignoring(AttributeError, KeyError, RuntimeError):
                for found in _list_backends():
                    if found.begun is not None:
                        begun = found.begun - self.uncounted[found.name, found.kind]
                        counts.append(Count(found.label, begun, found.name == awaited))
                    limits += [found.timeout] if found.timeout < math.inf else []
                    if found.is_queuing:
                        created_at = self._created_at.get(found.name, 0)
                        queuing[found.name] = torch_recorder.Group(found.label, found.ranks, found.timeout, created_at)
                        kinds.append(found.kind)
            self._queuing_groups = queuing
            self._queuing_backend = max(kinds, key=lambda kind: kind.startswith("nccl"), default="")
            groups = Groups(
                tuple(counts[:_MOST_GROUPS]), bool(queuing), min(limits, default=math.inf), max(limits, default=0.0)
            )
            has_changed = _begun(groups) != _begun(recorder.facts.groups)
            groups = groups._replace(changed_at_last_read=has_changed, has_open_calls=len(self._open_calls) > 0)
            if groups != recorder.facts.groups:
                recorder.note_facts(groups=groups)
        return groups


def _begun(groups: Groups) -> list[int]:
    return [count.begun for count in groups.counts]


class _Backend(NamedTuple):
    name: str  # of its group
    label: str  # for reports
    ranks: Sequence[int]  # in the group's own order
    kind: str
    begun: int | None  # None if it keeps no count
    timeout: float

    @property
    def is_queuing(self) -> bool:
        """The program may go on before a collective has finished. That is assumed of any unknown backend."""
        return self.kind not in (_HOST_BACKEND, "mpi", "fake")


def _groups() -> list[Any]:
    # The entry without devices stands for the groups that this rank is not in.
    return [group for group in list(sys.modules[C10D]._world.pg_group_ranks) if hasattr(group, "_device_types")]


def _list_backends() -> Iterator[_Backend]:
    for group in _groups():
        name, ranks = name_and_ranks(group)
        title = (
            "the default group" if is_default(group) else f"group {name[:8]} of ranks {shorten(pack_ranks(ranks), 40)}"
        )
        in_order = list(sys.modules[C10D]._world.pg_group_ranks[group])
        for kind, backend in _backends_of(group).items():
            begun = None
            with debug.ignoring(RuntimeError):
                begun = backend._get_sequence_number_for_group()
            yield _Backend(name, f"{title} ({kind})", in_order, kind, begun, _timeout_of(backend))


def _timeout_of(backend: Any) -> float:
    options = getattr(backend, "options", None)
    return math.inf if options is None else float(options._timeout.total_seconds())


reader = GroupReader()
