"""PyTorch: the hooks, and votes over Horovod's collectives."""

from __future__ import annotations

import functools
import importlib
import re
from typing import Any, Callable

from hvdsafe.adapters import hooks
from hvdsafe.gpu.probe import probe
from hvdsafe.record import layout
from hvdsafe.record.layout import Activity, Doing

_SUBMITS = re.compile(r"horovod_torch_(?:grouped_)?(allreduce|allgather|broadcast|alltoall|reducescatter|join|barrier)")
_UNREAD_OP = Activity(Doing.COLLECTIVE, "a Horovod op", layout.COLLECTIVE)
_NEXT = Activity(Doing.INPUT, "next() of a DataLoader")
_MAX_PENDING = 65536


@functools.lru_cache(maxsize=4096)
def _collective(kind: str, name: str) -> Activity:
    traits = layout.COLLECTIVE | (layout.REDUCES if kind in ("allreduce", "reducescatter") else 0)
    return Activity(Doing.COLLECTIVE, f'{kind} "{name}"' if name else kind, traits)


class _Library(hooks.Passthrough):
    """Horovod's extension module. Submitting returns a handle at once; the wait comes later and has only the handle."""

    def __init__(self, module: object) -> None:
        super().__init__(module)
        self._pending: dict[int, Activity] = {}
        hooks.watch(self, "horovod_torch_wait_and_clear", lambda given: self._pending.pop(given[0]), _UNREAD_OP)

    def __getattr__(self, attribute: str) -> Any:
        function = super().__getattr__(attribute)
        if not (kind := _SUBMITS.match(attribute)):
            return function

        def submit(*arguments: Any) -> int:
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


HOOKS: dict[str, Callable[[], None]] = {"Horovod's PyTorch ops": _hook_collectives, "DataLoader": _hook_loaders}
wait_for_compute_stream = probe.wait_for_default_stream


def allgather(numbers: list[int], name: str, process_set: Any) -> list[list[int]]:
    torch, hvd = importlib.import_module("torch"), importlib.import_module("horovod.torch")
    row = torch.tensor([numbers], dtype=torch.int64, device="cpu")
    return list(hvd.allgather(row, name, process_set=process_set or hvd.global_process_set).tolist())


def allgather_object(item: Any) -> list[Any]:
    return list(importlib.import_module("horovod.torch").allgather_object(item, name="hvdsafe.link"))
