"""This rank's monitor, and all that the rank holds for it: the record, descriptors, signals and a thread."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import faulthandler
import hashlib
import mmap
import os
import shlex
import signal
import socket
import sys
import threading
import time
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Callable

from hvdsafe.adapters.backend import Backend
from hvdsafe.adapters.returnn import returnn_config
from hvdsafe.jobdir import store
from hvdsafe.launchers import launcher, mpich
from hvdsafe.launchers.open_mpi_connection import Mailbox
from hvdsafe.link.control import Control
from hvdsafe.model.messages import (
    About,
    Configure,
    Connect,
    Descriptors,
    DumpPlaces,
    Endpoint,
    Listen,
    Look,
    Ping,
    Retire,
    Setup,
    TidyUp,
)
from hvdsafe.options import Options
from hvdsafe.rank import callbacks
from hvdsafe.rank.responder import Responder
from hvdsafe.rank.signal_pipe import SignalPipe
from hvdsafe.record import layout
from hvdsafe.record.exit_switch import ExitSwitch
from hvdsafe.record.stopwatch import stopwatch
from hvdsafe.record.writer import recorder
from hvdsafe.rescuing import rescuer
from hvdsafe.retry import protocol
from hvdsafe.supervisor import start, stderr_route
from hvdsafe.supervisor.stderr_route import StderrRoute
from hvdsafe.util import debug, linux, paths, spawn, threads
from hvdsafe.util.descriptors import OwnedDescriptors
from hvdsafe.util.text import say, shorten

_RESTARTS = 3
_TIDY_UP_LIMIT = 5.0
_SILENT_SECONDS = 10  # a monitor that has not ticked for this long is stopped or wedged
_LISTED_VARIABLES = (
    "CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID", "JOB_ID", "HOROVOD_CONTROLLER", "HVDSAFE_ATTEMPT",
    "TORCHELASTIC_RESTART_COUNT",
)  # fmt: skip


class Protection:
    def __init__(self, settings: Configure, owner: str, backend: Callable[[], Backend | None]) -> None:
        """Raises OSError if the monitor cannot be started, and then leaves nothing behind."""
        self.is_active = True
        self.responder = Responder(backend, self.share_connection_to_launcher)
        self._owner, self._settings = owner, settings
        self._folder = f"launch-{launcher.launch_key()}"
        self._listen: Listen | None = None  # these two are repeated to a restarted monitor
        self._connect: Connect | None = None
        self._stderr: StderrRoute | None = None
        self._owned = OwnedDescriptors()
        self._memory = mmap.mmap(-1, layout.SIZE, mmap.MAP_PRIVATE)
        with contextlib.ExitStack() as undo:
            undo.callback(self._owned.close_all)
            self._start(settings.options, undo)
            self._undo = undo.pop_all()

    def _start(self, options: Options, undo: contextlib.ExitStack) -> None:
        threads_before = threads.all_native_ids()
        # First, since it has the highest number: each growth of the table of descriptors takes some 15 ms.
        self._signals = SignalPipe(self._owned)
        record = self._owned.adopt(linux.memory_file(layout.FILE_NAME))
        os.ftruncate(record, layout.SIZE)
        linux.remap(self._memory, record)
        undo.callback(linux.remap, self._memory, None)
        switch = ExitSwitch(self._owned)
        undo.callback(switch.disarm)
        if options.read_stderr and stderr_route.needs_relay():
            with debug.ignoring(OSError):  # reports then lack the rank's last words
                self._stderr = StderrRoute(self._owned, start.relay())
        dump = self._owned.adopt(linux.memory_file("hvdsafe-dump"))
        pipe, copy = (self._stderr.pipe, self._stderr.copy) if self._stderr else (None, None)
        self._mailbox = Mailbox(self._owned)
        to_launcher = (mpich.pmi_socket(), self._mailbox.reader, start.hold_pipe())
        self._shared = Descriptors(record, dump, self._signals.reader, switch.writer, pipe, copy, *to_launcher)
        self._start_monitor()
        undo.callback(lambda: self._control.detach())
        # Open MPI and UCX allow any tracer as they start, and naming ours after that would break their shared memory.
        self._allow_native_stacks(linux.ANY_TRACER if _mpi_has_started() else self._monitor_pid)
        recorder.attach(self._memory)
        undo.callback(recorder.detach)
        stopwatch.sample_over(options.slow_after)
        if self._stderr is not None:
            self._stderr.divert()
            undo.callback(self._stderr.restore)
        self._listen_to_signals()
        undo.callback(self._release_signals)
        responder_id: Future[int] = Future()
        self._serving = threads.start("responder", lambda: self._serve(responder_id))
        if self._serving.done():
            raise OSError("no thread could be started")
        undo.callback(self._stop_serving)
        recorder.note_facts(
            responder_thread=threads.result_within(responder_id, spawn.START_LIMIT),
            own_threads=tuple(threads.all_native_ids() - threads_before),
            main_ident=threading.main_thread().ident,
            has_callbacks=callbacks.exist(),
            rescue_seconds=rescuer.time_limit(),
        )

    def close(self) -> None:
        self.is_active = False
        self._undo.close()

    def forget_in_child(self) -> None:
        # A forked child must not write to the record, or keep the launcher's pipes open through our descriptors.
        self.is_active = False
        self._undo.pop_all()
        linux.remap(self._memory, None)
        self._control.detach()
        self._release_signals()
        self._allow_native_stacks(self._monitor_pid)  # a loader's worker may be what hangs
        self._owned.disown(self._shared.record)  # by this the monitor knows the rank's descendants
        self._owned.close_all()

    def configure(self, settings: Configure) -> None:
        had_native_stacks, self._settings = self._settings.options.native_stacks, settings
        if not had_native_stacks:
            self._allow_native_stacks(linux.ANY_TRACER)
        stopwatch.sample_over(settings.options.slow_after)
        self._control.tell(self._settings)

    def listen(self, order: Listen) -> Endpoint | None:
        endpoint = self._control.ask_within(spawn.START_LIMIT, order, Endpoint) if self.is_active else None
        self._listen = dataclasses.replace(order, port=endpoint.port if endpoint else None)
        return endpoint

    def connect(self, order: Connect) -> None:
        self._connect = order
        if self.is_active:
            self._control.ask_within(spawn.START_LIMIT, order, Ping)

    def share_connection_to_launcher(self) -> None:
        with debug.ignoring(OSError):
            self._mailbox.send_connection()

    def let_monitor_tidy_up(self) -> None:
        """Waits for the monitor's last files, where the end of this process would kill it before it writes them."""
        if self.is_active and self._shared.hold_pipe is None and launcher.kills_leftovers():
            self._control.ask_within(_TIDY_UP_LIMIT + self._settings.options.notify_timeout, TidyUp(), Ping)

    def alert(self) -> None:
        self._control.tell(Look())

    def give_stderr_back(self) -> None:
        if self._stderr is not None:
            self._stderr.restore()

    def _start_monitor(self) -> None:
        self._ticks_at_start = self._ticks()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            kept = [theirs.fileno(), *(number for number in self._shared if number is not None)]
            stderr = self._stderr.original if self._stderr else None
            self._monitor_pid = spawn.start_detached(
                "hvdsafe.monitor", os.getpid(), theirs.fileno(), descriptors=kept, stderr=stderr
            )
            self._socket = self._owned.duplicate(ours.fileno())
        self._control = Control(socket.socket(fileno=self._socket), partial(self._owned.is_intact, self._socket))
        rank, size = launcher.rank_and_size()
        self._control.tell(Setup(rank, size, self._owner, self._folder, self._shared, self._settings))

    def _ticks(self) -> int:
        return int(memoryview(self._memory)[: layout.HEADER_SIZE].cast("Q")[layout.MONITOR_TICKS])

    def _allow_native_stacks(self, tracer: int) -> None:
        if self._settings.options.native_stacks:
            linux.allow_tracer(tracer)

    def _listen_to_signals(self) -> None:
        faulthandler.register(layout.DUMP_ALL_SIGNAL, self._shared.dump, all_threads=True)
        faulthandler.register(layout.DUMP_ONE_SIGNAL, self._shared.dump, all_threads=False)
        self._signals.use()

    def _release_signals(self) -> None:
        faulthandler.unregister(layout.DUMP_ALL_SIGNAL)
        faulthandler.unregister(layout.DUMP_ONE_SIGNAL)
        self._signals.give_up()

    def _stop_serving(self) -> None:
        if self._owned.is_intact(self._socket):
            self._control.tell(Retire())
            self._control.hang_up()
        threads.finishes(self._serving, 2.0)

    def _serve(self, own_id: Future[int]) -> None:
        own_id.set_result(threads.own_native_id())
        self._answer_until_monitor_is_gone()
        for restart in range(_RESTARTS):
            if not self.is_active or not self._owned.are_intact():
                break
            if restart == 0:
                _say_without_waiting(f"warning: the monitor of pid {os.getpid()} has gone; starting another.")
            with debug.ignoring(OSError):
                self._restart_monitor()
                self._answer_until_monitor_is_gone()
        if self.is_active:
            self._go_on_unprotected()

    def _restart_monitor(self) -> None:
        self._control.detach()
        self._owned.close(self._socket)
        self._start_monitor()
        self._allow_native_stacks(linux.ANY_TRACER)
        for order in filter(None, (self._listen, self._connect)):
            self._control.tell(order)

    def _answer_until_monitor_is_gone(self) -> None:
        ticks, silent_seconds, checked_at = -1, 0, time.monotonic()
        with debug.ignoring(EOFError):
            while self.is_active:
                request = self._control.receive()
                if request is not None:
                    self.responder.answer(self._control, request)
                if time.monotonic() - checked_at >= 1:
                    before, ticks, checked_at = ticks, self._ticks(), time.monotonic()
                    self._notice_closed_descriptors()
                    silent_seconds = silent_seconds + 1 if ticks == before else 0
                    # One that has never ticked may still be loading, from a slow file system.
                    if silent_seconds == _SILENT_SECONDS and ticks != self._ticks_at_start:
                        with debug.ignoring(OSError):
                            os.kill(self._monitor_pid, signal.SIGKILL)

    def _notice_closed_descriptors(self) -> None:
        # Python would go on writing to their numbers, which the program's next files get.
        if self._signals.was_closed or not self._owned.is_intact(self._shared.dump):
            self._release_signals()

    def _go_on_unprotected(self) -> None:
        self._notice_closed_descriptors()
        self.is_active = False
        self._control.detach()
        if self._stderr is not None and self._owned.are_intact():
            self._stderr.relay_if_needed()
        _say_without_waiting(f"warning: the monitor of pid {os.getpid()} has gone; this rank goes on unprotected.")
        if self._listen is not None and self._connect is not None and self._listen.size > 1:
            with debug.ignoring(Exception):
                from hvdsafe.rank.unwatched_notice import (
                    announce_unwatched,  # it loads ZeroMQ, which a rank otherwise never does
                )

                announce_unwatched(self._listen, self._connect, self._settings.options)


def _say_without_waiting(message: str) -> None:
    threads.start("say", lambda: say(message))  # the log's reader may have paused


def _mpi_has_started() -> bool:
    libraries, has_started = ctypes.CDLL(None), ctypes.c_int()
    if hasattr(libraries, "MPI_Initialized"):
        libraries.MPI_Initialized(ctypes.byref(has_started))
    return bool(has_started.value) or "mpi4py.MPI" in sys.modules


def settings_for_monitor(options: Options, dumps: DumpPlaces | None, is_timeout_given: bool) -> Configure:
    token = os.environ.get(protocol.TOKEN_VARIABLE)
    about = About(
        time=time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        name=shorten(options.name or launcher.scheduled_name() or returnn_config.file_name() or _script_name(), 200),
        command=shorten(sys.argv[0] if sys.argv else "", 200),  # arguments may hold passwords
        environment={name: os.environ[name] for name in _LISTED_VARIABLES if name in os.environ},
        retry_mark=protocol.digest(token) if token else "",
    )
    metrics_file = options.metrics_file and paths.absolute(options.metrics_file)
    absolute = dataclasses.replace(options, dir=paths.absolute(options.dir), metrics_file=metrics_file)
    directory, python_path = paths.working_directory(), os.environ.get("PYTHONPATH")
    return Configure(absolute, about, _timings_file(options), dumps, directory, python_path, is_timeout_given)


def _script_name() -> str:
    script = Path(sys.argv[0] if sys.argv else "")
    return script.parent.name if script.name == "__main__.py" else script.name


def _timings_file(options: Options) -> str | None:
    if not options.timeout.auto or options.timings == "":
        return None
    command = " ".join(map(shlex.quote, sys.argv))
    program = hashlib.sha256(f"{paths.working_directory()} {command}".encode(errors="replace")).hexdigest()[:16]
    return paths.absolute(options.timings or store.state_home() / "timings" / f"{program}.json")
