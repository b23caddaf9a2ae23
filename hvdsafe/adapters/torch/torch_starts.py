"""Makes PyTorch's NCCL groups tell whether the GPU has reached a collective, which tells a hung kernel from a wait.

Up to 2.14, the flight recorder has that once timing is on. The later backends leave it out, so for them a hook records
an event before each collective.
"""

from __future__ import annotations

import functools
import itertools
import os
import sys
from collections.abc import Collection
from ctypes import c_void_p
from typing import Any, NamedTuple

from hvdsafe.gpu.driver import Driver
from hvdsafe.util import debug

TIMED_BACKEND = "nccl"
MARKED_BACKENDS = ("nccl2", "nccl-lazy")
_HOOK_ID = 0x687664  # arbitrary; it must differ from those of other hooks
_MARKS_KEPT = 2000  # as many as the flight recorder has entries


class _Mark(NamedTuple):
    group: str
    operation: int
    device: int
    event: c_void_p


_marks: list[_Mark | None] = [None] * _MARKS_KEPT
_places = itertools.cycle(range(_MARKS_KEPT))
_timed_groups: set[str] = set()


def setting(name: str, default: str) -> str:
    """Returns one of the variables of PyTorch's NCCL backend, which had a shorter prefix up to 2.1."""
    return os.environ.get(f"TORCH_NCCL_{name}", os.environ.get(f"NCCL_{name}", default))


def is_on(name: str, default: bool) -> bool:
    return setting(name, str(default)).lower() not in ("0", "n", "no", "f", "false")


def note_starts(group: Any, backends: Collection[str]) -> None:
    """Does so from now on, unless the user has turned timing off."""
    if not is_on("ENABLE_TIMING", default=True):
        return
    if TIMED_BACKEND in backends:
        group._enable_collectives_timing()
        _timed_groups.add(group.group_name)
    driver = Driver.loaded()
    if driver is not None and any(name in backends for name in MARKED_BACKENDS):
        group.register_pre_hook(_HOOK_ID, functools.partial(_mark, sys.modules["torch"], driver, group.group_name))


def _mark(torch: Any, driver: Driver, group: str, call: Any) -> None:
    try:
        tensors = call.input_tensors or call.output_tensors
        if not (tensors[0].is_cuda if tensors else call.device is not None and call.device.type == "cuda"):
            return
        device = torch._C._cuda_getDevice()
        is_in_use = tensors[0].get_device() == device if tensors else torch._C._cuda_hasPrimaryContext(device)
        # An event in a capture would become part of the program's graph.
        if not is_in_use or torch._C._cuda_isCurrentStreamCapturing():
            return
        place = next(_places)
        old = _marks[place]
        if old is not None and old.device != device:
            _marks[place] = None
            driver.destroy_event(old.event)
        event = old.event if old is not None and old.device == device else driver.new_event()
        # Not through PyTorch, which would hold the GIL for as long as the launch queue is full.
        driver.record(event, torch._C._cuda_getCurrentRawStream(device))
        _marks[place] = _Mark(group, call.op_id, device, event)
    except Exception as error:  # noqa: BLE001 - it would keep the program's collective from being issued
        debug.ignored(error)


def has_started(entry: dict[str, Any]) -> bool | None:
    """Takes an unfinished entry of the flight recorder. Returns None if nothing has noted its start."""
    group = entry["process_group"][0]
    if entry["profiling_name"].startswith(f"{TIMED_BACKEND}:"):
        return entry["state"] == "started" or (False if group in _timed_groups else None)
    marks = [mark for mark in _marks if mark and (mark.group, mark.operation) == (group, entry["op_id"])]
    driver = Driver.loaded()
    return driver.is_done(marks[0].event) if marks and driver else None


def forget(group: str) -> None:
    """Drops what is known of an earlier group that had this name."""
    _timed_groups.discard(group)
    for place, mark in enumerate(_marks):
        if mark and mark.group == group:
            _marks[place] = mark._replace(group="")  # its event is used again
