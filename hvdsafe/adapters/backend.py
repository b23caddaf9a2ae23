"""What the rank's session needs from whatever joins the ranks."""

from __future__ import annotations

import abc
import functools
from collections.abc import Iterable
from typing import Any, Callable, List

from hvdsafe.adapters import hooks
from hvdsafe.gpu.probe import StreamWait
from hvdsafe.launchers import launcher
from hvdsafe.options import Options
from hvdsafe.record.writer import recorder
from hvdsafe.votes.channel import World

# Takes this rank's item, which JSON can hold, and returns those of all ranks in order.
Exchange = Callable[[Any], List[Any]]
# Takes the rank, the number of ranks and a way to reach them, and introduces the monitors to each other.
Meet = Callable[[int, int, Exchange], None]


class Backend(abc.ABC):
    name: str  # as given to init
    shutdown_name = "shutdown"  # as a report calls it
    # Whether another backend may take its place, because hvdsafe may have taken it up without being asked.
    gives_way = False
    closes_votes_at_shutdown = False  # or else at the next init
    # Whether we have imported mpi4py, which then finalizes MPI at Python's exit and at no other time.
    has_imported_mpi4py = False
    # Waits for the framework's own work on a GPU, if there is a way to.
    compute_stream: StreamWait | None = None

    @abc.abstractmethod
    def start(self, options: Options, meet: Meet, on_shutdown: Callable[[Callable[[], None]], None]) -> World:
        """Starts on all ranks together. It must have `meet` called on every rank, as soon as they can all be reached.

        When the backend is later shut down, by anyone, it calls `on_shutdown(the function that does so)`.
        """

    @abc.abstractmethod
    def shut_down(self) -> None: ...

    def await_all_ranks(self, options: Options) -> None:  # noqa: B027 - not every backend can
        """Waits for all ranks. This comes before `start`, in a job that has shut a backend down."""

    def start_again(self) -> None:  # noqa: B027 - most backends have nothing to do
        """Takes note that `init` has been called while the backend is up."""

    def adapt_to_frameworks(self, options: Options) -> None:  # noqa: B027 - not every backend has a framework
        """Hooks the loaded frameworks.

        It is called after each `init`, since the program may have imported another framework meanwhile.
        """

    def keep_own_record(self) -> None:  # noqa: B027 - not every backend has one
        """Puts the backend's own record of its collectives into the flight record."""

    def is_peer_error(self, error: BaseException) -> bool:
        """Returns whether the error only says that another rank has gone."""
        return False


def install_hooks(wanted: Iterable[hooks.Hook]) -> None:
    """Tells the user, and the monitor, of those that do not fit."""
    for hook in wanted:
        loss = f"cannot fully follow {hook.name} in the installed version. {hook.loss}"
        if hooks.install(hook, on_coarse_use=functools.partial(launcher.warn_once, loss)) is hooks.Fit.BLIND:
            recorder.note_facts(is_blind=True)
            launcher.warn_once(loss)
