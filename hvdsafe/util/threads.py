"""Threads that can be abandoned, for calls that may never return."""

from __future__ import annotations

import itertools
import os
import sys
import threading
import time
from concurrent import futures
from typing import Callable, TypeVar

from hvdsafe.util import debug

T = TypeVar("T")
NAME_PREFIX = "hvdsafe-"
_CPU_CLOCK_OF_A_THREAD = 6


def start(name: str, work: Callable[[], T]) -> futures.Future[T]:
    """Runs `work` on a daemon thread. An executor would not do: it joins its threads at exit."""
    future: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001 - handed to whoever waits for the result
            debug.ignored(error)
            future.set_exception(error)

    try:
        threading.Thread(target=run, name=NAME_PREFIX + name, daemon=True).start()
    except RuntimeError as error:  # out of threads, or the interpreter is exiting
        debug.ignored(error)
        future.set_exception(error)
    return future


def finishes(future: futures.Future[T], seconds: float) -> bool:
    return bool(futures.wait([future], min(max(seconds, 0.0), threading.TIMEOUT_MAX)).done)


def result_within(future: futures.Future[T], seconds: float) -> T | None:
    """The result, or None if the work failed or is not done in time."""
    return future.result() if finishes(future, seconds) and future.exception() is None else None


def run_within(name: str, seconds: float, work: Callable[[], T]) -> T | None:
    return result_within(start(name, work), seconds)


def all_native_ids() -> set[int]:
    """Also of the threads that Python does not know."""
    return set(map(int, os.listdir("/proc/self/task")))


def own_native_id() -> int:
    if sys.version_info >= (3, 8):
        return threading.get_native_id()
    return _id_of_clock(time.pthread_getcpuclockid(threading.get_ident()))


def is_foreign(thread: threading.Thread) -> bool:
    """Native code has started it."""
    return type(thread).__name__ == "_DummyThread"


def native_ids() -> dict[int, int]:
    """The kernel's id of each thread that is in Python code, by its `ident`."""
    if sys.version_info >= (3, 8):
        # The stand-in for a thread that native code has started outlives it, and the ident may be used again.
        started = [thread for thread in threading.enumerate() if not is_foreign(thread)]
        known = {thread.ident: thread.native_id for thread in started if thread.ident and thread.native_id}
        # After a fork, as under `hvdsafe run`, Python may still give the id that the main thread had in the parent.
        if sys._current_frames().keys() <= known.keys() and all(map(is_alive, known.values())):
            return known
    # Asking for the clock of an ended thread can crash, so listing and asking are one call into C, during which no
    # thread can end.
    idents, again = itertools.tee(itertools.chain.from_iterable(itertools.starmap(sys._current_frames, [()])))
    clocks = dict(zip(idents, map(time.pthread_getcpuclockid, again)))
    return {ident: _id_of_clock(clock) for ident, clock in clocks.items()}


def _id_of_clock(clock: int) -> int:
    """The id of a thread's CPU clock is made of the thread's own."""
    return ~(clock >> 3)


def cpu_nanoseconds(native_id: int) -> int:
    """Of a thread of this process. Raises OSError if it has ended."""
    return time.clock_gettime_ns(~native_id << 3 | _CPU_CLOCK_OF_A_THREAD)


def is_alive(native_id: int) -> bool:
    try:
        cpu_nanoseconds(native_id)
    except OSError:
        return False
    return True
