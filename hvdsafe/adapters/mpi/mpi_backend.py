"""Plain MPI, through mpi4py. Progress is `step()`, barriers and votes."""

from __future__ import annotations

import atexit
import importlib
import sys
from typing import Any, Callable

from hvdsafe.adapters.backend import Backend, Meet
from hvdsafe.errors import UsageError
from hvdsafe.options import Options
from hvdsafe.votes.channel import World


class MpiBackend(Backend):
    name = "mpi"

    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self._on_shutdown: Callable[[Callable[[], None]], None] | None = None

    def start(self, options: Options, meet: Meet, on_shutdown: Callable[[Callable[[], None]], None]) -> World:
        self.has_imported_mpi4py = "mpi4py.MPI" not in sys.modules
        try:
            mpi_world = importlib.import_module("hvdsafe.adapters.mpi.mpi_world")
        except (ImportError, RuntimeError) as error:
            raise UsageError(
                f'backend="mpi" needs mpi4py, which does not load ({error}). Run: pip install mpi4py'
            ) from error
        if not mpi_world.is_usable():
            raise UsageError(
                'backend="mpi" needs MPI to be running with MPI_THREAD_MULTIPLE. That is the default of mpi4py: leave '
                "mpi4py.rc.initialize and thread_level as they are, or call MPI.Init_thread() before init."
            )
        world: World = mpi_world.MpiWorld(self._comm)
        meet(world.rank, world.size, world.exchange)
        self._on_shutdown = on_shutdown
        atexit.register(self.shut_down)
        return world

    def shut_down(self) -> None:
        atexit.unregister(self.shut_down)
        on_shutdown, self._on_shutdown = self._on_shutdown, None
        if on_shutdown is not None:
            on_shutdown(lambda: None)  # MPI is the program's, and stays up
