"""Reads from PyTorch's process groups how many collectives each has begun, whoever has issued them.

Nothing here keeps a group alive: PyTorch closes its connections only when the last reference goes.
"""

from __future__ import annotations

import collections
import json
import math
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Callable

from hvdsafe.gpu.probe import Progress, probe
from hvdsafe.model.state import Count, Doing, Groups
from hvdsafe.record import layout
from hvdsafe.record.layout import Activity
from hvdsafe.record.writer import recorder
from hvdsafe.util import debug, threads
from hvdsafe.util.text import pack_ranks, shorten

C10D = "torch.distributed.distributed_c10d"
QUEUING_BACKENDS = ("nccl", "xccl")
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
        self._awaited_group: Callable[[], str | None] = lambda: None
        self._period = 1.0
        self._stopping = threading.Event()
        self._reading: Future[None] | None = None

    def start(self, period: float, awaited_group: Callable[[], str | None]) -> None:
        self._period, self._awaited_group = period, awaited_group
        if self._reading is None or self._reading.done():
            self._stopping = threading.Event()
            self._reading = threads.start("groups", self._keep_reading)

    def stop(self) -> None:
        """Leaves the final counts in the record."""
        reading, self._reading = self._reading, None
        if reading is not None:
            self._stopping.set()
            threads.finishes(reading, 5.0)
        self.uncounted.clear()

    def _keep_reading(self) -> None:
        stopping, entered_at, is_last = self._stopping, 0, False
        recorder.note_facts(own_threads=(*recorder.facts.own_threads, threads.own_native_id()))
        self._read()
        while not is_last:
            is_last = stopping.wait(self._period)
            groups, entered_before, entered_at = self._read(), entered_at, recorder.total(layout.ENTERED_AT)
            if entered_at == entered_before and groups.changed_at_last_read:
                # No hook has run, so these come from compiled code.
                slot = recorder.thread.slot
                slot.finish(slot.enter(_UNSEEN))
                entered_at = recorder.total(layout.ENTERED_AT)

    def _read(self) -> Groups:
        counts, is_queued, limits, awaited = [], False, [], self._awaited_group()
        with self.lock, debug.ignoring(AttributeError, KeyError, RuntimeError):
            for name, label, kind, begun, limit in _list_backends():
                counts.append(Count(label, begun - self.uncounted[name, kind], name == awaited))
                is_queued |= kind in QUEUING_BACKENDS and begun > 0
                limits += [limit] if limit < math.inf else []
        groups = Groups(
            tuple(counts[:_MOST_GROUPS]), is_queued, min(limits, default=math.inf), max(limits, default=0.0)
        )
        groups = groups._replace(changed_at_last_read=_begun(groups) != _begun(recorder.facts.groups))
        if groups != recorder.facts.groups:
            recorder.note_facts(groups=groups)
        return groups


def _begun(groups: Groups) -> list[int]:
    return [count.begun for count in groups.counts]


def _list_backends() -> Iterator[tuple[str, str, str, int, float]]:
    """Yields for each backend its group's name, a label for reports, its kind, its sequence number and its
    timeout.
    """
    for group in list(sys.modules[C10D]._world.pg_group_ranks):
        if not hasattr(group, "_device_types"):  # it stands for the groups that this rank is not in
            continue
        name, ranks = name_and_ranks(group)
        title = (
            "the default group" if is_default(group) else f"group {name[:8]} of ranks {shorten(pack_ranks(ranks), 40)}"
        )
        for kind, backend in _backends_of(group).items():
            with debug.ignoring(RuntimeError):  # it keeps no count
                yield name, f"{title} ({kind})", kind, backend._get_sequence_number_for_group(), _timeout_of(backend)


def _timeout_of(backend: Any) -> float:
    options = getattr(backend, "options", None)
    return math.inf if options is None else float(options._timeout.total_seconds())


reader = GroupReader()


def wait_for_compute_stream(ordinal: int, progress: Progress) -> None:
    """Is a `StreamWait`. The default stream also waits for NCCL, so it tells something only if NCCL is not running."""
    if recorder.facts.groups.is_queued:
        native = sys.modules["torch._C._distributed_c10d"]
        if not hasattr(native, "_dump_nccl_trace_json"):
            return
        is_running = is_nccl_running(json.loads(native._dump_nccl_trace_json(False, True)).get("pg_status", {}))
        if is_running:
            progress.finish()  # NCCL starts only after the work that was queued before it
        if is_running is not False:
            return
    probe.wait_for_default_stream(ordinal, progress)


def is_nccl_running(statuses: Mapping[str, Mapping[str, str]]) -> bool | None:
    """Reads whether it is from PyTorch's flight recorder.

    None if it cannot tell: it notes starts only with TORCH_NCCL_ENABLE_TIMING.
    """
    is_known = bool(statuses)
    for status in statuses.values():
        queued, started, completed = (
            int(status[f"last_{at}_collective"]) for at in ("enqueued", "started", "completed")
        )
        if queued != completed:
            if started > completed:
                return True
            is_known = is_known and started >= 0
    return False if is_known else None
