"""Notes how this process ends: an uncaught exception, sys.exit, and the stages of Python's exit."""

from __future__ import annotations

import abc
import atexit
import os
import sys
import threading
import traceback
from typing import Any, Callable, NoReturn

from hvdsafe.adapters import hooks
from hvdsafe.adapters.error_text import describe
from hvdsafe.adapters.returnn import returnn_errors
from hvdsafe.errors import CudaError, MismatchError, PeerError
from hvdsafe.gpu.log_lines import is_gpu_fault
from hvdsafe.model.evidence import PythonFrame
from hvdsafe.model.state import Failure, Phase
from hvdsafe.record.writer import recorder
from hvdsafe.util import debug
from hvdsafe.util.text import shorten


class Listener(abc.ABC):
    @abc.abstractmethod
    def is_peer_error(self, error: BaseException) -> bool: ...

    @abc.abstractmethod
    def alert(self) -> None:
        """Tells the monitor that a failure has been noted in the record."""

    @abc.abstractmethod
    def await_verdict(self) -> None: ...

    @abc.abstractmethod
    def before_process_ends(self) -> None: ...


def _kind_of(error: BaseException, text: str, listener: Listener) -> Failure:
    if isinstance(error, KeyboardInterrupt):
        return Failure.INTERRUPT
    if isinstance(error, CudaError) or is_gpu_fault(text):
        return Failure.GPU_FAULT
    return Failure.PEER_ERROR if isinstance(error, PeerError) or listener.is_peer_error(error) else Failure.EXCEPTION


def _is_uncaught(error: BaseException) -> bool:
    # Libraries call sys.excepthook, and set sys.last_value, for errors that they have handled.
    last: object = getattr(sys, "last_value", None)
    if error.__traceback__ is None or is_interactive() or id(error) != id(last):
        return False
    return error.__traceback__.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")


def _is_new_failure(error: BaseException) -> bool:
    if not _is_uncaught(error) or isinstance(error, MismatchError):
        return False
    # An exception that leaves a loop over `iterate` casts a vote, and that may have met another call.
    return recorder.facts.failure in (Failure.NONE, Failure.MISMATCH)


def _frames_of(error: BaseException) -> tuple[PythonFrame, ...]:
    frames = [
        PythonFrame(frame.f_code.co_filename[-300:], line or 0, frame.f_code.co_name[:100])
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return tuple(frames[-60:])


def note_exit_status(status: object) -> None:
    if threading.current_thread() is threading.main_thread():
        if not isinstance(status, int):
            status = 0 if status is None else 1  # Python prints anything else
        recorder.note_exit_status(status % 256)


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect) or "ipykernel.kernelapp" in sys.modules


def skips_mpi_finalize() -> bool:
    """Returns whether the program has told mpi4py not to call it at exit. By default it does if it starts MPI."""
    settings = getattr(sys.modules.get("mpi4py"), "rc", None)
    finalize = getattr(settings, "finalize", None)
    return (getattr(settings, "initialize", True) if finalize is None else finalize) in (False, "no")


class Endings:
    """Installs itself for the rest of the process's life."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._pid = os.getpid()
        self._excepthook, sys.excepthook = sys.excepthook, self._on_exception
        if sys.version_info >= (3, 8):  # before that, the monitor finds a thread's error in the log
            self._thread_excepthook, threading.excepthook = threading.excepthook, self._on_thread_exception
        sys.exit = hooks.mark(self._noting_status(sys.exit), sys.exit)
        # Python calls this when the main program is over, to wait for the other threads, one of which may never end.
        self._join_threads, vars(threading)["_shutdown"] = vars(threading)["_shutdown"], self._on_main_done
        _after_all_exit_handlers(self._on_handlers_done)

    def _on_exception(self, kind: type[BaseException], error: BaseException, trace: Any) -> None:
        with debug.ignoring(Exception):  # the program's error must be printed in any case
            if _is_new_failure(error):  # another rank's failure may bring a report while this one is being printed
                recorder.note_facts(traceback=_frames_of(error))
        try:
            self._excepthook(kind, error, trace)
        finally:
            self._note(error)

    def _note(self, error: BaseException | None) -> None:
        if error is not None and _is_new_failure(error):
            self.note_failure(error)

    def note_failure(self, error: BaseException) -> None:
        text = describe(error)
        kind = _kind_of(error, text, self._listener)
        recorder.note_facts(failure=kind, failure_text=text, traceback=_frames_of(error))
        self._listener.alert()

    def _on_thread_exception(self, event: Any) -> None:
        if event.exc_value is not None and event.exc_type is not SystemExit:
            name = shorten(getattr(event.thread, "name", "?"), 80)
            recorder.note_facts(thread_error=f"thread {name} died of {describe(event.exc_value)}")
        self._thread_excepthook(event)

    @staticmethod
    def _noting_status(real_exit: Callable[[Any], NoReturn]) -> Callable[..., NoReturn]:
        # An exit handler cannot learn the status, and the process may never get as far as showing it.

        def exit(status: Any = None) -> NoReturn:
            note_exit_status(status)
            try:
                real_exit(status)
            except SystemExit as error:
                hooks.hide_frame(error)
                raise

        return exit

    def _on_main_done(self) -> None:
        if os.getpid() == self._pid:
            self._note(getattr(sys, "last_value", None))  # in case the program has replaced our excepthook
            self._note_caught_error()
            recorder.note_facts(phase=Phase.EXITING)
            if recorder.facts.failure not in (Failure.NONE, Failure.INTERRUPT):
                self._listener.await_verdict()
        self._join_threads()

    def _note_caught_error(self) -> None:
        if not recorder.exit_status() or recorder.facts.failure is not Failure.NONE:
            return
        # A rank that catches the error of another's going, and then exits with a failure, is not the one to blame.
        text = recorder.error_since_last_step()
        if returnn_errors.caught is not None:
            self.note_failure(returnn_errors.caught)
        elif self._listener.is_peer_error(RuntimeError(text)):
            recorder.note_facts(failure=Failure.PEER_ERROR, failure_text=text)
            self._listener.alert()

    def _on_handlers_done(self) -> None:
        if os.getpid() == self._pid and recorder.facts.phase is Phase.EXITING:
            self._listener.before_process_ends()
            recorder.note_facts(phase=Phase.FINALIZING)


def finalize_mpi_before_hard_exit(listener: Listener) -> None:
    # `hvd.shutdown(); os._exit(0)` is a clean end under plain Horovod, and how a multiprocessing worker ends. With
    # mpi4py owning MPI, nothing would finalize it there, and the launcher would fail the job.
    real_exit, pid = os._exit, os.getpid()

    def _exit(status: int) -> NoReturn:
        mpi = sys.modules.get("mpi4py.MPI")
        if status == 0 and os.getpid() == pid and recorder.facts.has_left:
            listener.before_process_ends()
            recorder.note_facts(phase=Phase.FINALIZING)
            if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized():
                mpi.Finalize()
        real_exit(status)

    if not hooks.is_hooked(real_exit):
        os._exit = hooks.mark(_exit, real_exit)


def _after_all_exit_handlers(action: Callable[[], None]) -> None:
    # Handlers that were registered before ours run after it. But atexit drops each only after the last has run.

    class RunsWhenDropped:
        def __call__(self) -> None:
            pass

        def __del__(self) -> None:
            action()

    atexit.register(RunsWhenDropped())
