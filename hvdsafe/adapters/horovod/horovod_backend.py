"""Horovod: which flavour and version is in use, its init and shutdown, and its stall inspector."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import os
import re
import sys
from types import MethodType
from typing import Any, Callable

from hvdsafe.adapters import hooks, late_hooks
from hvdsafe.adapters.backend import Backend, Meet, install_hooks
from hvdsafe.adapters.horovod.gloo_store import GlooStore
from hvdsafe.adapters.horovod.horovod_world import HorovodWorld
from hvdsafe.adapters.tensorflow import keras_3, tensorflow
from hvdsafe.adapters.torch import torch
from hvdsafe.diagnosis import learning
from hvdsafe.errors import UsageError
from hvdsafe.launchers import horovodrun, launcher
from hvdsafe.options import Options
from hvdsafe.record.writer import recorder
from hvdsafe.util import debug
from hvdsafe.util.text import say, shorten
from hvdsafe.votes import channel
from hvdsafe.votes.channel import World

WITHOUT_MPI4PY = (
    "barriers and votes take a millisecond or more, and with TensorFlow the ranks' monitors meet only at the first "
    "collective, before which status, dump and a full report are not to be had"
)
GET_MPI4PY = "Install it with `pip install mpi4py`, or for an unusual MPI with `pip install --no-binary mpi4py mpi4py`."
_FRAMEWORKS = {"tensorflow": tensorflow, "torch": torch}
_OLDEST, _WITH_PROCESS_SETS = (0, 19), (0, 23)
_STALL_PERIOD = "HOROVOD_STALL_CHECK_TIME_SECONDS"
# Gloo's errors name its source file. "Connection reset by peer" alone may be any loader's.
_PEER_ERROR = re.compile(r"Horovod has been shut down|gloo/transport")


def loaded_frameworks() -> list[str]:
    return [name for name in _FRAMEWORKS if f"horovod.{name}.mpi_ops" in sys.modules]


def find() -> Any:
    """Returns the Horovod module that the program has imported, or else the one for its framework."""
    candidates = loaded_frameworks() or sorted(_FRAMEWORKS, key=lambda name: name not in sys.modules)
    problems = []
    for name in candidates:
        try:
            module = importlib.import_module(f"horovod.{name}")
            if hasattr(module, "init"):
                return module
        except ImportError as error:
            problems.append(f"horovod.{name}: {error}")
    raise UsageError(f"Horovod cannot be imported ({'; '.join(problems)}). Install it for TensorFlow or PyTorch.")


def import_all_frameworks() -> list[str]:
    """Returns those that Horovod was built for."""
    for name in _FRAMEWORKS:
        with debug.ignoring(ImportError):
            importlib.import_module(f"horovod.{name}")
    return loaded_frameworks()


def hooks_to_install() -> list[hooks.Hook]:
    return [hook for framework in loaded_frameworks() for hook in _FRAMEWORKS[framework].HOOKS]


def version() -> tuple[int, ...]:
    """Raises UsageError if Horovod is missing or too old."""
    try:
        text = str(getattr(importlib.import_module("horovod"), "__version__", "0"))
    except ImportError as error:
        raise UsageError(f"Horovod cannot be imported ({error}). Install it in this environment.") from error
    found = tuple(map(int, re.findall(r"\d+", text)[:2]))
    if found < _OLDEST:
        raise UsageError(f"hvdsafe needs Horovod 0.19 or later, and this is {text}. Upgrade Horovod.")
    return found


def init(comm: Any, process_sets: Any) -> None:
    if not process_sets:
        find().init(comm)
    elif version() < _WITH_PROCESS_SETS:
        raise UsageError("process_sets needs Horovod 0.23 or later. Upgrade Horovod, or leave the argument out.")
    else:
        find().init(comm, process_sets)


def intercept_init(on_init: Callable[[Backend], None]) -> None:
    """Makes every flavour's `hvd.init` hand a backend to `on_init`, which starts it. This imports nothing."""
    late_hooks.when_defined("horovod.common.basics", "HorovodBasics", "init", functools.partial(_intercept, on_init))


def _intercept(on_init: Callable[[Backend], None], basics: Any) -> None:
    original = basics.init
    if hooks.is_hooked(original):
        return

    def init(self: Any, comm: Any = None, *more: Any, **named: Any) -> None:
        version()
        on_init(HorovodBackend(comm, lambda: original(self, comm, *more, **named)))

    basics.init = hooks.mark(init, original)
    # Before 0.24, a flavour binds the method as it is imported.
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] in ("horovod", "__main__") and module is not None:
            for name, value in list(vars(module).items()):
                if type(value) is MethodType and value.__func__ is original:
                    setattr(module, name, MethodType(basics.init, value.__self__))


class HorovodBackend(Backend):
    name = "horovod"
    shutdown_name = "hvd.shutdown"

    def __init__(self, comm: Any, real_init: Callable[[], None]) -> None:
        self._comm, self._real_init, self._hvd = comm, real_init, find()
        self._framework = _FRAMEWORKS[self._hvd.__name__.split(".")[1]]
        # With these, the compute stream waits for NCCL too, and tells nothing.
        if not any(os.environ.get(f"HOROVOD_ENABLE_{name}", "0") != "0" for name in ("ASYNC_COMPLETION", "XLA_OPS")):
            self.compute_stream = self._framework.wait_for_compute_stream

    def start(self, options: Options, meet: Meet, on_shutdown: Callable[[Callable[[], None]], None]) -> World:
        if options.enabled:
            _tune_stall_inspector(options)
        must_run_no_op = self._framework.FIRST_OP_FIXES_DEVICES
        meets_in_store = must_run_no_op and horovodrun.uses_gloo() and launcher.rank_and_size()[1] > 1
        if meets_in_store:  # first, since Horovod 0.19 closes the store as its init returns
            _meet_in_gloo_store(options, meet)
        world = self._start_horovod()
        if not meets_in_store:
            if must_run_no_op and isinstance(world, HorovodWorld) and world.size > 1:
                hooks.run_beside_next_collective(functools.partial(_meet_unrecorded, meet, world))
            else:
                meet(world.rank, world.size, world.exchange)
        _intercept_shutdown(on_shutdown)
        return world

    def start_again(self) -> None:
        self._real_init()  # for another flavour

    def _start_horovod(self) -> World:
        # mpi4py goes first and so owns MPI. Horovod would finalize it under our votes when any rank shuts down.
        mpi_world = self._import_mpi()
        is_ours = mpi_world is not None and HorovodBackend.has_imported_mpi4py
        with mpi_world.fatal_errors() if is_ours else contextlib.nullcontext():
            self._real_init()
        hvd = self._hvd
        if mpi_world is None or hvd.size() == 1 or not hvd.mpi_enabled() or not mpi_world.is_usable():
            return HorovodWorld(hvd.rank(), hvd.size(), self._framework.Allgather)
        world: World = mpi_world.MpiWorld(self._comm)
        return world

    def _import_mpi(self) -> Any:
        has_one_thread = os.environ.get("HOROVOD_MPI_THREADS_DISABLE", "0") != "0"
        if horovodrun.uses_gloo() or has_one_thread or not self._hvd.mpi_built():
            return None
        is_first = "mpi4py.MPI" not in sys.modules
        try:
            mpi_world = importlib.import_module("hvdsafe.adapters.mpi.mpi_world")
        except (ImportError, RuntimeError) as error:
            launcher.warn_once(f"mpi4py does not load ({shorten(str(error), 200)}), so {WITHOUT_MPI4PY}. {GET_MPI4PY}")
            return None
        HorovodBackend.has_imported_mpi4py |= is_first  # it holds for every later init too
        return mpi_world

    def shut_down(self) -> None:
        self._hvd.shutdown()

    def adapt_to_frameworks(self, options: Options) -> None:
        has_tensorflow = "tensorflow" in loaded_frameworks()
        if has_tensorflow:
            with debug.ignoring(*hooks.MISFITS):
                channel.refuse_votes_while(tensorflow.tracing_test())
        if not options.enabled:
            return
        install_hooks(hooks_to_install())
        for framework in loaded_frameworks():
            with debug.ignoring(*hooks.MISFITS):  # a slow rank is then named less often
                _FRAMEWORKS[framework].time_work()
        if has_tensorflow:
            with debug.ignoring(*hooks.MISFITS):
                keras_3.warn_on_use(functools.partial(launcher.warn_once, f"{keras_3.PROBLEM}. {keras_3.REMEDY}"))

    def is_peer_error(self, error: BaseException) -> bool:
        return bool(_PEER_ERROR.search(str(error)))


def _meet_in_gloo_store(options: Options, meet: Meet) -> None:
    rank, size = launcher.rank_and_size()
    # Long enough for the monitor to report a rank that never comes.
    store = GlooStore(rank, size, patience=2 * options.startup_timeout + 60)
    try:
        meet(rank, size, store.exchange)
    except OSError as error:
        say(f"warning: rank {rank} cannot meet the others in horovodrun's store ({error}). Protection is local only.")


def _meet_unrecorded(meet: Meet, world: World) -> None:
    recorder.hide_this_thread()
    meet(world.rank, world.size, world.exchange)


def _intercept_shutdown(around: Callable[[Callable[[], None]], None]) -> None:
    # `hvd.shutdown` is bound at import, but it looks up the C function on every call.
    for framework in loaded_frameworks():
        with debug.ignoring(*hooks.MISFITS):
            library = sys.modules[f"horovod.{framework}.mpi_ops"]._basics.MPI_LIB_CTYPES
            original = library.horovod_shutdown
            if not hooks.is_hooked(original):
                library.horovod_shutdown = hooks.mark(functools.partial(around, original), original)


def _tune_stall_inspector(options: Options) -> None:
    """Has rank 0 name the ranks that owe a tensor before `timeout` is over, which takes up to three periods."""
    timeout = min(options.timeout.seconds, learning.FLOOR if options.timeout.auto else math.inf)
    # Horovod logs a warning each period, so a period below warn_after would add to the log of a healthy job.
    period = min(timeout / 5, options.warn_after)
    if period < 60:
        os.environ.setdefault(_STALL_PERIOD, str(max(1, int(period))))
    with debug.ignoring(ValueError):
        recorder.note_facts(stall_period=float(int(os.environ.get(_STALL_PERIOD, 60))))
