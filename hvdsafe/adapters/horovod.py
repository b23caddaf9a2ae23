"""Horovod: which flavour is in use, its init and shutdown, its stall inspector, and votes over its collectives."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import sys
from types import ModuleType
from typing import Any, Callable

from hvdsafe.adapters import hooks, tensorflow, torch
from hvdsafe.errors import UsageError
from hvdsafe.votes.channel import FLAGS, Tally

_ADAPTERS = {"tensorflow": tensorflow, "torch": torch}
_STALL_PERIOD = "HOROVOD_STALL_CHECK_TIME_SECONDS"
_ECHO = re.compile(r"Horovod has been shut down|Connection (closed|reset) by peer|gloo/transport.*(Read|Write|Socket)")


def loaded_frameworks() -> list[str]:
    return [name for name in _ADAPTERS if f"horovod.{name}.mpi_ops" in sys.modules]


def find() -> Any:
    """The Horovod module that the program has imported, or else the one for its framework."""
    candidates = loaded_frameworks() or sorted(_ADAPTERS, key=lambda name: name not in sys.modules)
    problems = []
    for name in candidates:
        try:
            module = importlib.import_module(f"horovod.{name}")
            if hasattr(module, "init"):
                return module
        except ImportError as error:
            problems.append(f"horovod.{name}: {error}")
    raise UsageError(f"Horovod cannot be imported ({'; '.join(problems)}). Install it for TensorFlow or PyTorch.")


def adapter_for(hvd: ModuleType) -> Any:
    return _ADAPTERS[hvd.__name__.split(".")[1]]


def install_hooks() -> list[str]:
    """Returns the hooks that do not fit the installed versions."""
    misfits = []
    for framework in loaded_frameworks():
        for name, install in _ADAPTERS[framework].HOOKS.items():
            try:
                install()
            except hooks.MISFITS:
                misfits.append(name)
    return misfits


def intercept_init(around: Callable[[Callable[[], None], Any], None]) -> None:
    """Makes every flavour's `hvd.init` call `around(the real init, comm)`."""
    try:
        basics = importlib.import_module("horovod.common.basics").HorovodBasics
    except ImportError as error:
        raise UsageError(f"Horovod cannot be imported ({error}). Install it in this environment.") from error
    original = basics.init
    if not hooks.is_hooked(original):

        def init(self: Any, comm: Any = None, process_sets: Any = None) -> None:
            around(lambda: original(self, comm, process_sets), comm)

        basics.init = hooks.mark(init, original)


def intercept_shutdown(around: Callable[[Callable[[], None]], None]) -> None:
    """`hvd.shutdown` is bound at import, but it looks up the C function on every call."""
    for framework in loaded_frameworks():
        with contextlib.suppress(*hooks.MISFITS):
            library = sys.modules[f"horovod.{framework}.mpi_ops"]._basics.MPI_LIB_CTYPES
            if not hooks.is_hooked(original := library.horovod_shutdown):
                library.horovod_shutdown = hooks.mark(lambda original=original: around(original), original)


def tune_stall_inspector(timeout: float) -> float:
    """Has rank 0 name the ranks that owe a tensor before `timeout` is over, which takes up to three periods."""
    if timeout < 300:
        os.environ.setdefault(_STALL_PERIOD, str(max(1, int(timeout / 5))))
    with contextlib.suppress(ValueError):
        return float(os.environ.get(_STALL_PERIOD, 60))
    return 60.0


def is_echo(error: BaseException) -> bool:
    """Whether the error only says that another rank has gone."""
    return bool(_ECHO.search(str(error)))


class HorovodWorld:
    """All ranks, reached through Horovod itself: under Gloo, or where MPI allows only one thread."""

    def __init__(self, hvd: ModuleType) -> None:
        self._adapter, self._is_alone = adapter_for(hvd), hvd.size() == 1

    def exchange(self, item: Any) -> list[Any]:
        return [item] if self._is_alone else list(self._adapter.allgather_object(item))

    def open_transport(self, process_set: Any, in_background: bool) -> _Transport:
        if self._is_alone:
            return _Transport(lambda numbers: [numbers])
        name = f"hvdsafe.vote.{process_set.process_set_id if process_set else 0}.{in_background:d}"
        return _Transport(lambda numbers: self._adapter.allgather(numbers, name, process_set))


class _Transport:
    def __init__(self, allgather: Callable[[list[int]], list[list[int]]]) -> None:
        self._allgather = allgather

    def tally(self, name_hash: int, flags: int) -> Tally | None:
        rows = self._allgather([name_hash, flags])
        if any(row[0] != name_hash for row in rows):
            return None
        return tuple(sum((row[1] >> flag & 1) << member for member, row in enumerate(rows)) for flag in range(FLAGS))

    def gather(self, number: int) -> list[int]:
        return [row[0] for row in self._allgather([number, 0])]
