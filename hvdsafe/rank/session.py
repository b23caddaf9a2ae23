"""The one object that owns all that hvdsafe has in the training process, and the order in which it starts and ends."""

from __future__ import annotations

import atexit
import faulthandler
import math
import os
import shutil
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Callable, NoReturn

from hvdsafe.adapters import libraries
from hvdsafe.adapters.backend import Backend, Exchange
from hvdsafe.adapters.returnn import returnn_config
from hvdsafe.adapters.tensorflow import tensorflow
from hvdsafe.errors import MismatchError, UsageError
from hvdsafe.events import services
from hvdsafe.gpu import dump_arming
from hvdsafe.launchers import horovodrun, launcher
from hvdsafe.link.topology import MAX_RANKS
from hvdsafe.model.causes import Cause
from hvdsafe.model.messages import Configure, DumpPlaces
from hvdsafe.model.state import Doing, Failure, Phase
from hvdsafe.model.verdict import Abort
from hvdsafe.options import Options, resolve
from hvdsafe.rank import callbacks, endings
from hvdsafe.rank.meeting import Meeting
from hvdsafe.rank.protection import Protection, settings_for_monitor
from hvdsafe.rank.stop_signal import StopSignal
from hvdsafe.record.layout import Activity
from hvdsafe.record.writer import recorder
from hvdsafe.util import debug, linux, paths, scrub, threads
from hvdsafe.util.spawn import OWNER_VARIABLE
from hvdsafe.util.text import say, shorten
from hvdsafe.votes import channel
from hvdsafe.votes.channel import Channel
from hvdsafe.votes.stop_request import stop_request

_RANK_VARIABLE = "_HVDSAFE_RANK_PID"  # set while a backend is up
_VERDICT_WAIT = 20.0  # beyond callback_timeout; the monitor normally ends the process long before


class Session(endings.Listener):
    def __init__(self) -> None:
        self.options = Options()
        self._arguments: dict[str, object] = {}
        self._config: object = None
        self._given: dict[str, Any] = {}  # the options that were set for this rank, checked
        self._settled: dict[str, Any] = {}  # what the ranks have agreed on, where they differed
        self._owner = os.urandom(8).hex()
        self._protection: Protection | None = None
        self._dump_places: DumpPlaces | None = None  # CUDA keeps them for the life of the process
        self._endings: endings.Endings | None = None
        self._backend: Backend | None = None  # the last one that was started
        self._channel: Channel | None = None  # while that is up
        self._unclosed: Channel | None = None
        self._stop_signal = StopSignal()
        self._has_shut_down = self._has_failed_to_protect = self._is_start_put_off = False

    @property
    def is_up(self) -> bool:
        return self._channel is not None

    @property
    def backend_name(self) -> str | None:
        return None if self._backend is None else self._backend.name

    def is_monitored(self) -> bool:
        return self._protection is not None and self._protection.is_active

    def is_helper_of_a_rank(self) -> bool:
        # Other ranks that a rank starts are not, since it starts those before its own init.
        return os.environ.get(_RANK_VARIABLE, str(os.getpid())) != str(os.getpid())

    # Options and protection.

    def check_options(self, config: object, arguments: Mapping[str, object]) -> Options:
        """Raises OptionError, and changes nothing."""
        return _options_from(resolve({**self._arguments, **arguments}, self._config if config is None else config))

    def take_options(self, config: object, arguments: Mapping[str, object]) -> None:
        self._arguments.update(arguments)
        self._config = self._config if config is None else config
        if self._protection is not None:
            self.protect()

    def protect(self, may_start: bool = True) -> None:
        """Starts, stops or adjusts protection, to suit the options as they are now."""
        given = resolve(self._arguments, returnn_config.find_config() if self._config is None else self._config)
        if self._has_shut_down:
            self._has_shut_down, self._settled = False, {}
            self.stop_protection()
        self._settled = {
            name: value for name, value in self._settled.items() if given.get(name) == self._given.get(name)
        }
        self._given = given
        self._apply_options()
        self._is_start_put_off = not may_start
        if may_start:
            self._start_protection()

    def _apply_options(self) -> None:
        self.options = _options_from({**self._given, **self._settled})
        scrub.hide_in_full(self.options.notify)
        for problem in services.problems_with(self.options.notify) if self.options.enabled else ():
            launcher.warn_once(problem)
        debug.configure(self.options.debug, f"rank {launcher.rank_and_size()[0]}")
        if not self.options.enabled:
            self.stop_protection()
        elif self._protection is not None:
            self._protection.configure(self._settings())

    def _start_protection(self) -> None:
        if not self.options.enabled or self._protection is not None or self.is_up:
            return
        try:
            self._protection = Protection(self._settings(), self._owner, lambda: self._backend)
        except OSError as error:
            if not self._has_failed_to_protect:
                say(f"warning: cannot start the monitor ({error}). This rank goes on unprotected.")
            self._has_failed_to_protect = True
            return
        os.environ[OWNER_VARIABLE] = self._owner
        self._endings = self._endings or endings.Endings(self)
        libraries.follow()

    def _settings(self) -> Configure:
        return settings_for_monitor(self.options, self._arm_gpu_dump(), "timeout" in {**self._given, **self._settled})

    def _arm_gpu_dump(self) -> DumpPlaces | None:
        if self.options.gpu_dump and self._dump_places is None:
            try:
                self._dump_places = dump_arming.arm()
                atexit.register(self._remove_unwatched_dumps)
            except dump_arming.TooLate:
                launcher.warn_once(
                    "gpu_dump has no effect, because CUDA has already started. Call hvdsafe.init() before anything "
                    "uses the GPU, or launch with HVDSAFE_GPU_DUMP=1 and `hvdsafe run`."
                )
            except OSError as error:
                launcher.warn_once(f"gpu_dump has no effect, because it needs a temporary folder ({error}).")
        return self._dump_places

    def _remove_unwatched_dumps(self) -> None:
        if self._dump_places is not None and not self.is_monitored():  # or else the monitor will
            shutil.rmtree(self._dump_places.own_folder, ignore_errors=True)

    def stop_protection(self) -> None:
        protection, self._protection = self._protection, None
        if protection is not None:
            protection.close()
            os.environ.pop(OWNER_VARIABLE, None)

    # The backend.

    def start(self, backend: Backend, watches_init: bool = True) -> None:
        """Without `watches_init`, the monitor starts only once all ranks have arrived."""
        if self._backend is not None and self._backend.gives_way and type(backend) is not type(self._backend):
            self.shut_down()
        if self._has_shut_down:
            self._await_all_ranks(backend)
        self.protect(may_start=watches_init)
        self._stop_signal.listen(self.options.stop_signal)
        if self._backend is not None and self.is_up:
            if type(backend) is not type(self._backend):
                raise UsageError("hvdsafe is up on another backend. Call hvdsafe.shutdown() first, or use only one.")
            backend.start_again()
        else:
            self._start_backend(backend)
        backend.adapt_to_frameworks(self.options)
        if self._protection is not None and not faulthandler.is_enabled():
            faulthandler.enable(2)  # after MPI, whose own crash handlers then still run
        recorder.note_facts(phase=Phase.RUNNING)

    def _await_all_ranks(self, backend: Backend) -> None:
        # The monitors of the last init can still see a rank that works before it comes. New ones could not.
        recorder.note_facts(phase=Phase.INIT, is_init_optional=False)
        try:
            backend.await_all_ranks(self.options)
        finally:
            recorder.note_facts(phase=Phase.RUNNING)

    def _close_last_channel(self) -> None:
        if self._unclosed is not None:
            self._unclosed.close()
            self._unclosed = None

    def _start_backend(self, backend: Backend) -> None:
        self._backend = backend
        recorder.note_facts(phase=Phase.INIT, is_init_optional=False)
        # Freeing a communicator may wait for all ranks. They come here together, but they shut down one by one.
        self._close_last_channel()
        threads_before = threads.all_native_ids()
        try:
            world = backend.start(self.options, self._meet, self._shut_down)
        except BaseException:
            recorder.note_facts(phase=Phase.LOADING)
            raise
        new_threads = threads.all_native_ids() - threads_before - set(threads.native_ids().values())
        recorder.note_facts(backend_threads=(*recorder.facts.backend_threads, *new_threads))
        self._channel = Channel(world, self.is_monitored, self._end_alone, self._on_mismatch, tensorflow.is_end_of_data)
        channel.use(self._channel)
        os.environ[_RANK_VARIABLE] = str(os.getpid())

    def _meet(self, rank: int, size: int, exchange: Exchange) -> None:
        if horovodrun.is_elastic():
            return  # no rank of such a job has a monitor
        meeting = Meeting(rank, size, exchange, self._given)
        self._settled = meeting.settle_options()
        self._apply_options()
        if self._is_start_put_off:
            self._start_protection()
            recorder.note_facts(phase=Phase.INIT, is_init_optional=False)
        if self.options.enabled:
            libraries.follow()  # also on a rank without a monitor, or the others would vote without it
            stop_request.toolkit_signal = meeting.stop_signal
        with debug.ignoring(UsageError):  # on another thread
            self._stop_signal.listen(self.options.stop_signal)
        if self.options.enabled and size > MAX_RANKS:
            raise UsageError(f"hvdsafe handles up to {MAX_RANKS} ranks, and this job has {size}.")
        meeting.link_monitors(self._protection)
        self._stop_signal.job_folder = Path(paths.absolute(self.options.dir), meeting.job)

    def shut_down(self) -> None:
        if self._backend is not None and self.is_up:
            self._backend.shut_down()

    def _shut_down(self, real_shutdown: Callable[[], None]) -> None:
        # Protection stays, to watch the exit.
        if self._protection is not None and self._protection.responder.wrapped_up.is_set():
            return  # the job is being ended, and this would only raise errors on the other ranks
        closing, self._channel = self._channel, None
        if closing is None or self._backend is None:
            real_shutdown()
            return
        channel.use(None)
        stop_request.toolkit_signal = 0
        os.environ.pop(_RANK_VARIABLE, None)
        self._has_shut_down, self._unclosed = True, closing
        if recorder.facts.failure is Failure.NONE:
            closing.await_deferred()
        recorder.note_facts(has_left=True)
        if self._protection is not None or self._backend.has_imported_mpi4py:
            endings.finalize_mpi_before_hard_exit(self)
        slot = recorder.thread.slot
        outer = slot.enter(Activity(Doing.SHUTDOWN, self._backend.shutdown_name))
        self.alert()
        try:
            real_shutdown()
            if self._backend.closes_votes_at_shutdown:
                self._close_last_channel()
        finally:
            slot.enter(outer)

    def forget_in_child(self) -> None:
        # A forked loader is not the rank.
        protection, self._protection = self._protection, None
        self._channel = self._unclosed = self._dump_places = None
        channel.use(None)
        if protection is not None:
            protection.forget_in_child()
        recorder.detach()
        self._owner, self._endings = os.urandom(8).hex(), None

    # Failures of this rank.

    def abort(self, reason: str) -> NoReturn:
        self._fail(Failure.REQUESTED, reason)
        if self.is_monitored():
            self._await_wrap_up()
            self._await_end(_VERDICT_WAIT)
        else:
            callbacks.run(Abort(Cause.REQUESTED.value, (), reason, None), self.options.callback_timeout)
        say(f"ending this rank: {reason}")
        os._exit(self.options.exit_code)

    def fail_and_await_end(self, kind: Failure, text: str) -> None:
        """Returns only if nothing ends the job."""
        self._fail(kind, text)
        if self.is_monitored():
            self.await_verdict()
            # Under action="warn", long enough for the monitors to see where this rank is.
            self._await_end(_VERDICT_WAIT if self.options.action == "abort" else 2.0)

    def note_fatal_error(self, error: Exception) -> None:
        """Notes an error that ends this rank, although a library will catch it."""
        if self._endings is not None and not isinstance(error, MismatchError):
            self._endings.note_failure(error)

    def _fail(self, kind: Failure, text: str) -> None:
        if recorder.facts.failure is Failure.NONE:
            recorder.note_facts(failure=kind, failure_text=shorten(text, 600))
        self.alert()

    def _on_mismatch(self, problem: str) -> None:
        self.fail_and_await_end(Failure.MISMATCH, problem)

    def _end_alone(self, problem: str) -> None:
        """Ends this rank for a missed deadline where there is no monitor."""
        if self.options.action == "warn":
            say(f"warning: {problem}.")
            return
        say(f"ending this rank: {problem}. There is no report, because no monitor is running.")
        os._exit(self.options.exit_code)

    def _await_wrap_up(self) -> None:
        if self._protection is not None:
            seconds = min(self.options.callback_timeout + self.options.gpu_dump + _VERDICT_WAIT, threading.TIMEOUT_MAX)
            responder = self._protection.responder
            while seconds > 0 and not responder.wrapped_up.wait(seconds):
                seconds = responder.held_until - time.monotonic()

    def _await_end(self, seconds: float) -> None:
        """Waits longer while the leader lets other ranks finish their saves."""
        while seconds > 0:
            time.sleep(seconds)
            seconds = self._protection.responder.held_until - time.monotonic() if self._protection else 0.0

    def is_peer_error(self, error: BaseException) -> bool:
        return self._backend is not None and self._backend.is_peer_error(error)

    def alert(self) -> None:
        if self._protection is not None and self._protection.is_active:
            self._protection.alert()

    def await_verdict(self) -> None:
        """Keeps a rank that has failed where it is, until the others have given their evidence."""
        if self.is_monitored() and self.options.action == "abort":
            self._await_wrap_up()

    def give_stderr_back(self) -> None:
        if self._protection is not None:
            self._protection.give_stderr_back()

    def before_process_ends(self) -> None:
        if self._protection is not None:
            self._protection.give_stderr_back()
            self._protection.let_monitor_tidy_up()
            if not endings.skips_mpi_finalize():
                self._protection.share_connection_to_launcher()
            if self._protection.is_active and self._protection.responder.wrapped_up.is_set():
                # The launcher would answer this rank's exit by killing the others, which may be saving.
                linux.pause_after_python(max(self.options.exit_timeout, self.options.busy_timeout) + _VERDICT_WAIT)


def _options_from(given: Mapping[str, Any]) -> Options:
    # Someone at a prompt is idle, not hung.
    defaults = {"action": "warn", "warn_after": math.inf} if endings.is_interactive() else {}
    return Options(**{**defaults, **given})


session = Session()
os.register_at_fork(after_in_child=session.forget_in_child)
