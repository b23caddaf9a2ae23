"""torch.distributed: its init and its end. The process groups are the program's, and hvdsafe only reads them."""

from __future__ import annotations

import atexit
import functools
import math
import os
import re
import sys
import time
from typing import Any, Callable

from hvdsafe.adapters import hooks, late_hooks
from hvdsafe.adapters.backend import Backend, Meet, install_hooks
from hvdsafe.adapters.torch import torch_collectives, torch_groups, torch_recorder
from hvdsafe.adapters.torch.torch_groups import C10D
from hvdsafe.adapters.torch.torch_world import TorchWorld
from hvdsafe.gpu.probe import probe
from hvdsafe.options import Options
from hvdsafe.record.writer import recorder
from hvdsafe.util import debug, threads
from hvdsafe.util.text import say
from hvdsafe.votes.channel import World

NO_STORE = "Its process group has no store for the ranks to meet in. Use the backend nccl or gloo."
_NOT_ALL_LAUNCHED = (
    "Its process group has more ranks than the launcher has started, and the rest may run without hvdsafe. "
    "Launch all ranks with torchrun, or call hvdsafe.protect() at the top of the program."
)
_LONGEST_WAIT_FOR_GLOO = 2.0  # arbitrary; it takes one turn on a core
_FOR_RANKS_IN_DOUBT = 30.0  # seconds; arbitrary. With a TCP store or Gloo, rank 0's init has waited for all of them.
_WITHOUT_STORE = ("mpi", "fake")
_PEER_ERROR = re.compile(
    r"gloo/transport|Application timeout caused|ncclRemoteError|Watchdog caught collective"
    r"|failed to pass monitoredBarrier"
)


def is_initialized() -> bool:
    return C10D in sys.modules and bool(sys.modules[C10D].is_initialized())


def has_store() -> bool:
    return sys.modules[C10D].get_backend() not in _WITHOUT_STORE


class TorchBackend(Backend):
    name = "torch"
    shutdown_name = "destroy_process_group"
    gives_way = True
    closes_votes_at_shutdown = True  # they hold the group's store
    running: TorchBackend | None = None
    may_lack_ranks = False  # some may run without hvdsafe, and would never come to the meeting

    def __init__(self, init: functools.partial[Any] | None = None) -> None:
        """`init` is the program's call of `init_process_group`, unless that has been made already."""
        self._init = init
        self.compute_stream = probe.wait_for_default_stream

    def problem(self, launched: int | None) -> str:
        """Returns why the ranks could not meet after this `init`; empty if they can.

        `launched` is the number of processes that are known to have hvdsafe, or None if the program itself has it.
        """
        assert self._init is not None
        given = {
            **dict(zip(("backend", "init_method", "timeout", "world_size"), self._init.args)),
            **self._init.keywords,
        }
        if str(given.get("backend")).lower() in _WITHOUT_STORE:
            return NO_STORE
        size = given.get("world_size", -1)
        size = os.environ.get("WORLD_SIZE", "") if size == -1 else size
        is_larger = launched is not None and (int(size) > launched if str(size).isdigit() else launched == 1)
        return _NOT_ALL_LAUNCHED if is_larger else ""

    def await_all_ranks(self, options: Options) -> None:
        self.start_again()
        with debug.ignoring(TimeoutError):  # `start` says so
            _new_world(options).exchange(None)

    def start(self, options: Options, meet: Meet, on_shutdown: Callable[[Callable[[], None]], None]) -> World:
        if options.enabled:
            torch_recorder.turn_on()
        self.start_again()
        self._world = _new_world(options, _FOR_RANKS_IN_DOUBT if self.may_lack_ranks else math.inf)
        try:
            meet(self._world.rank, self._world.size, self._world.exchange)
        except TimeoutError as error:
            loss = "It is not protected." if self.may_lack_ranks else "Protection is local only."
            say(f"warning: rank {self._world.rank} cannot meet the others ({error}). {loss}")
        self._on_shutdown, self._pid, TorchBackend.running = on_shutdown, os.getpid(), self
        atexit.unregister(_let_gloo_finish)
        atexit.register(_let_gloo_finish)  # also after a shutdown, since a DDP model keeps its group alive
        atexit.register(self.shut_down)
        return self._world

    def start_again(self) -> None:
        init, self._init = self._init, None  # its arguments may hold the store
        if init is not None:
            init()

    def adapt_to_frameworks(self, options: Options) -> None:
        if options.enabled:
            install_hooks(torch_collectives.HOOKS)
            torch_collectives.follow(options)

    def shut_down(self, destroy: Callable[[], None] = lambda: None) -> None:
        def end() -> None:
            try:
                destroy()
            finally:
                torch_groups.reader.stop()
            self._world.close()

        if TorchBackend.running is not self or os.getpid() != self._pid:
            destroy()
            return
        TorchBackend.running = None
        atexit.unregister(self.shut_down)
        torch_collectives.stop_following()
        self._on_shutdown(end)

    def keep_own_record(self) -> None:
        torch_groups.reader.keep_flight_recorder()

    def is_peer_error(self, error: BaseException) -> bool:
        return bool(_PEER_ERROR.search(str(error)))


def _let_gloo_finish() -> None:
    # A thread of Gloo needs the GIL to free a finished collective. If it still waits for that when Python ends, the
    # process aborts (PyTorch's issue 190489). A thread may pass the GIL to another unseen, so two looks must agree.
    # PyTorch 2.7 and earlier do not name these threads.
    deadline, quiet_looks = time.monotonic() + _LONGEST_WAIT_FOR_GLOO, 0
    while quiet_looks < 2 and time.monotonic() < deadline:
        time.sleep(0.001)
        quiet_looks = 0 if threads.is_any_runnable("pt_gloo_runloop") else quiet_looks + 1


def _new_world(options: Options, first_patience: float = math.inf) -> TorchWorld:
    c10d = sys.modules[C10D]
    patience = options.startup_timeout + options.busy_timeout + 60  # the monitor reports a rank that never comes
    return TorchWorld(c10d.get_rank(), c10d.get_world_size(), c10d._get_default_store(), patience, first_patience)


def intercept_init(on_init: Callable[[TorchBackend], bool]) -> None:
    """Makes `init_process_group` offer a backend to `on_init`, which says whether it has started it.

    This imports nothing, since programs set PyTorch's variables before they import it.
    """

    def init(call: functools.partial[Any]) -> None:
        if not on_init(TorchBackend(call)):
            call()

    for name, around in (("init_process_group", init), ("destroy_process_group", _destroy)):
        late_hooks.when_defined(C10D, "", name, functools.partial(late_hooks.replace_everywhere, name, around))


def _destroy(call: functools.partial[Any]) -> None:
    group = call.args[0] if call.args else call.keywords.get("group")
    if TorchBackend.running is None:
        call()
    elif group is None or torch_groups.is_default(group):
        error = sys.exc_info()[1]
        # In a `finally`, which under NCCL may never end, and then the error is never printed.
        if error is not None and not recorder.error_since_last_step():
            hooks.note_error(error)
        TorchBackend.running.shut_down(call)
    else:
        with torch_groups.reader.lock:
            call()
