"""PyTorch: the hooks for its loaders and for Horovod's ops, and bytes over Horovod's allgather."""

from __future__ import annotations

import functools
import importlib
import re
import time
from typing import Any, Callable

from hvdsafe.adapters import hooks
from hvdsafe.gpu.probe import probe
from hvdsafe.model.state import Doing
from hvdsafe.record import layout
from hvdsafe.record.layout import Activity
from hvdsafe.record.stopwatch import stopwatch
from hvdsafe.record.writer import recorder

_SUBMITS = re.compile(r"horovod_torch_(?:grouped_)?(allreduce|allgather|broadcast|alltoall|reducescatter|join|barrier)")
_UNREAD_OP = Activity(Doing.COLLECTIVE, "a Horovod op", layout.COLLECTIVE)
_NEXT = Activity(Doing.INPUT, "next() of a DataLoader")
_MAX_PENDING = 65536


@functools.lru_cache(maxsize=4096)
def _collective(kind: str, name: str) -> Activity:
    traits = layout.COLLECTIVE | (layout.REDUCES if kind in ("allreduce", "reducescatter") else 0)
    traits |= layout.BROADCASTS if kind == "broadcast" else 0
    return Activity(Doing.COLLECTIVE, f'{kind} "{name}"' if name else kind, traits)


class _Library(hooks.Passthrough):
    """Horovod's extension module. Submitting returns a handle at once; the wait comes later and has only the handle."""

    def __init__(self, module: object) -> None:
        super().__init__(module)
        self._pending: dict[int, Activity] = {}
        hooks.watch(self, "horovod_torch_wait_and_clear", lambda given: self._pending.pop(given[0]), _UNREAD_OP)

    def __getattr__(self, attribute: str) -> Any:
        function = super().__getattr__(attribute)
        kind = _SUBMITS.match(attribute)
        if not kind:
            return function

        def submit(*arguments: Any) -> int:
            if recorder.observer:
                recorder.observer.note_submission(kind[1])
            handle: int = function(*arguments)
            if len(self._pending) < _MAX_PENDING:
                name = next((given for given in arguments if isinstance(given, (str, bytes))), "")
                self._pending[handle] = _collective(kind[1], name.decode() if isinstance(name, bytes) else name)
            return handle

        setattr(self, attribute, submit)
        return submit


def _hook_collectives() -> None:
    ops: Any = importlib.import_module("horovod.torch.mpi_ops")
    if not isinstance(ops.mpi_lib, _Library):
        ops.mpi_lib = _Library(ops.mpi_lib)


def _hook_loaders() -> None:
    iterator_class = importlib.import_module("torch.utils.data.dataloader")._BaseDataLoaderIter
    hooks.watch(iterator_class, "__next__", lambda _: _NEXT, _NEXT)


def _hook_loaders_coarsely(on_use: Callable[[], None]) -> None:
    hooks.watch_coarsely(importlib.import_module("torch.utils.data").DataLoader, "__iter__", _NEXT, on_use)


def time_work() -> None:
    # The backward pass stands for compute. A hook on each module's call would cost too much.

    def end(began_at: int) -> None:
        if stopwatch.owner is recorder.thread.slot.words:
            stopwatch.count_as_compute(began_at)

    autograd = importlib.import_module("torch.autograd")
    hooks.time_calls(autograd, "backward", lambda _: functools.partial(end, time.monotonic_ns()))


LOADER_HOOK = hooks.Hook(
    "DataLoader",
    _hook_loaders,
    "A rank that waits for one is reported as stuck, and not as input_stall.",
    _hook_loaders_coarsely,
)
LOSS_OF_COLLECTIVES = (
    "So timeout is off until the program has called hvdsafe.step() twice, and reports tell less well who only "
    "waits. Crashes, stopped ranks and the deadlines of barriers and sections still end the job."
)
HOOKS = (hooks.Hook("Horovod's PyTorch ops", _hook_collectives, LOSS_OF_COLLECTIVES), LOADER_HOOK)
FIRST_OP_FIXES_DEVICES = False
wait_for_compute_stream = probe.wait_for_default_stream


class Allgather:
    """Joins all ranks' bytes, without a GPU."""

    def __init__(self, name: str, **among: Any) -> None:
        self._name, self._among = name, among

    def __call__(self, own: bytes) -> bytes:
        torch, hvd = importlib.import_module("torch"), importlib.import_module("horovod.torch")
        tensor = torch.tensor(list(own), dtype=torch.uint8, device="cpu")
        return bytes(hvd.allgather(tensor, self._name, **self._among).tolist())

    def close(self) -> None:
        pass
