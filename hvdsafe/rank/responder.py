"""Answers the monitor's questions that need this process's address space. Nothing depends on an answer."""

from __future__ import annotations

import ctypes
import threading
import time
from types import FrameType
from typing import Callable

from hvdsafe.adapters.backend import Backend
from hvdsafe.adapters.mpi import mpi_calls
from hvdsafe.adapters.tensorflow import tf_step_count
from hvdsafe.gpu.captures import captures
from hvdsafe.gpu.probe import probe
from hvdsafe.link.control import Control, Request
from hvdsafe.model.evidence import NATIVE_THREAD_NAME, PythonFrame, PythonThread
from hvdsafe.model.messages import (
    AskDevices,
    AskProbe,
    AskStacks,
    AskStep,
    AskWaits,
    Devices,
    Hold,
    KeepBackendRecord,
    Message,
    Ping,
    Probed,
    Save,
    Saved,
    Stacks,
    Step,
    Waits,
    WrapUp,
)
from hvdsafe.model.samples import PythonState
from hvdsafe.model.verdict import Abort
from hvdsafe.rank import callbacks, waits
from hvdsafe.record.writer import recorder
from hvdsafe.rescuing import rescuer
from hvdsafe.rescuing.gate import gate
from hvdsafe.util import debug, threads
from hvdsafe.util.text import shorten

_TURN_OF_THE_GIL = 0.02
_LAST_STEPS = 20.0  # of the abort, after a rescue


class _MainThreadCheck:
    """Tells whether the main thread has executed any bytecode, which looking at its stack cannot.

    The interpreter runs a pending call between two bytecodes of the main thread. Ours is C's sem_post, so no Python
    code is slipped into that thread.
    """

    def __init__(self) -> None:
        self._libc = ctypes.PyDLL(None)
        self._libc.calloc.restype = ctypes.c_void_p
        self._semaphore = ctypes.c_void_p(self._libc.calloc(1, 64))  # never freed: the call may come at exit
        self._libc.sem_init(self._semaphore, 0, 0)
        self._is_pending = False

    def has_run_bytecode(self) -> bool:
        """Returns whether it has since the last call."""
        if not self._is_pending:
            self._add_call()
            time.sleep(_TURN_OF_THE_GIL)
        has_run = bool(self._libc.sem_trywait(self._semaphore) == 0)
        if has_run:
            self._add_call()
        return has_run

    def _add_call(self) -> None:
        self._is_pending = self._libc.Py_AddPendingCall(self._libc.sem_post, self._semaphore) == 0


class Responder:
    def __init__(self, backend: Callable[[], Backend | None], before_end: Callable[[], None]) -> None:
        self.wrapped_up = threading.Event()
        self.held_until = 0.0
        self._backend, self._before_end, self._main_thread = backend, before_end, _MainThreadCheck()
        self._positions: dict[int, tuple[tuple[int, int], ...]] = {}

    def answer(self, control: Control, request: Request) -> None:
        def reply() -> None:
            answer = None
            with debug.ignoring(Exception):  # the monitor does without
                answer = self._answer_to(request.message)
            control.answer(request, answer)

        if isinstance(request.message, (AskProbe, AskStep, KeepBackendRecord, Save, WrapUp)):  # these take their time
            threads.start("answer", reply)
        else:
            reply()

    def _answer_to(self, question: Message) -> Message:
        if isinstance(question, AskWaits):
            try:
                return self._waits(question)
            except Exception as error:  # noqa: BLE001 - the monitor must not take the silence for a hang
                debug.ignored(error)
                return Waits(error=shorten(repr(error), 200))
        if isinstance(question, AskStacks):
            return Stacks(_stacks())
        if isinstance(question, AskStep):
            return Step(tf_step_count.read())
        if isinstance(question, AskDevices):
            return Devices(tuple(probe.pci_bus_ids(0.2)))
        backend = self._backend()
        if isinstance(question, AskProbe):
            compute_stream = backend.compute_stream if backend else None
            with captures.held_off() as is_harmless:
                return Probed(tuple(probe.run(question.seconds, compute_stream)) if is_harmless else ())
        if isinstance(question, KeepBackendRecord) and backend:
            backend.keep_own_record()
        if isinstance(question, Hold):
            self.held_until = time.monotonic() + question.seconds + _LAST_STEPS
            gate.close(question.seconds + _LAST_STEPS)
        if isinstance(question, Save):
            recorder.note_facts(is_saving=True)
            try:
                return Saved(rescuer.attempt(question))
            finally:
                recorder.note_facts(is_saving=False)
        if isinstance(question, WrapUp):
            self._before_end()
            abort = Abort(question.cause, question.culprits, question.summary, question.report)
            callbacks.run(abort, question.seconds)
            self.wrapped_up.set()
        return Ping()

    def _waits(self, question: AskWaits) -> Waits:
        main_has_moved, everyone = self._main_thread.has_run_bytecode(), waits.python_threads()
        before, self._positions = self._positions, {}
        workers = []
        for number in everyone.keys() & question.active_threads:
            thread, frames = everyone[number]
            position = self._positions[number] = tuple((id(frame.f_code), frame.f_lasti) for frame in frames)
            # A tight loop hands over the GIL at the same place nearly every time.
            is_looping = number in before and waits.awaits_only_the_gil(frames[0])
            has_moved = is_looping or position != before.get(number, position)
            if thread is threading.main_thread():
                has_moved = main_has_moved
            name = shorten(thread.name, 80) if thread else str(number)
            is_daemon = thread is not None and thread.daemon
            in_loop, waits_for_ranks = waits.is_in_loop(frames[0]), bool(mpi_calls.mpi_call_in(frames[0]))
            workers.append(PythonState(number, name, is_daemon, has_moved, in_loop, waits_for_ranks))
        return Waits(tuple(workers), waits.follow(everyone, question.training_threads, question.in_framework))


def _users_threads() -> list[tuple[threading.Thread | None, FrameType]]:
    known = {thread.ident: thread for thread in threading.enumerate()}
    found = [(known.get(ident), frame) for ident, frame in threads.innermost_frames().items()]
    return [(thread, frame) for thread, frame in found if not (thread and thread.name.startswith(threads.NAME_PREFIX))]


def _stacks() -> tuple[PythonThread, ...]:
    found = []
    for thread, innermost in _users_threads():
        frames = [
            PythonFrame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
            for frame in threads.outwards(innermost)
        ]
        name = thread.name[:80] if thread else NATIVE_THREAD_NAME
        found.append(PythonThread(name, thread is threading.main_thread(), 1, tuple(reversed(frames))))
    return tuple(found)
