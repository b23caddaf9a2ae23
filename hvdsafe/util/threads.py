"""Threads that can be abandoned, for calls that may never return."""

from __future__ import annotations

import gc
import itertools
import os
import sys
import threading
import time
from collections.abc import Iterator
from concurrent import futures
from types import FrameType
from typing import Callable, TypeVar

from hvdsafe.util import debug

T = TypeVar("T")
NAME_PREFIX = "hvdsafe-"
_CPU_CLOCK_OF_A_THREAD = 6
_NO_ARGUMENTS = {True: ()}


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
    """Returns the result, or None if the work failed or is not done in time."""
    return future.result() if finishes(future, seconds) and future.exception() is None else None


def run_within(name: str, seconds: float, work: Callable[[], T]) -> T | None:
    return result_within(start(name, work), seconds)


def all_native_ids() -> set[int]:
    """Returns the kernel's ids, also of the threads that Python does not know."""
    return set(map(int, os.listdir("/proc/self/task")))


def is_any_runnable(name: str) -> bool:
    """Returns whether a thread with that name in the kernel runs, or waits for a core.

    If none has the name, this asks about all threads that native code has started.
    """
    started_by_python = {thread.ident for thread in threading.enumerate() if not is_foreign(thread)}
    pythons = {native_id for ident, native_id in native_ids().items() if ident in started_by_python}
    stats = []
    for native_id in all_native_ids() - pythons - {own_native_id()}:
        with debug.ignoring(OSError), open(f"/proc/self/task/{native_id}/stat", "rb") as stat:
            stats.append(stat.read())
    named = [stat for stat in stats if f"({name})".encode() in stat]
    return any(b") R " in stat for stat in named or stats)


def own_native_id() -> int:
    if sys.version_info >= (3, 8):
        return threading.get_native_id()
    return _id_of_clock(time.pthread_getcpuclockid(threading.get_ident()))


def is_foreign(thread: threading.Thread) -> bool:
    """Returns whether native code has started it."""
    return type(thread).__name__ == "_DummyThread"


def _call_without_collecting(read: Iterator[T]) -> list[T]:
    """Exhausts `read`, which must run only C code, in one call into C and with the garbage collector off.

    Up to Python 3.11, `sys._current_frames` allocates while it holds the lock on the list of threads. A collection at
    that moment can free a `threading.local`, which needs the same lock. No other thread runs during the one call, so
    none sees the collector off, and none ends.
    """
    was_on = filter(None, itertools.starmap(gc.isenabled, [()]))
    for_off, for_on = itertools.tee(map(_NO_ARGUMENTS.__getitem__, was_on))
    turn_off, turn_on = itertools.starmap(gc.disable, for_off), itertools.starmap(gc.enable, for_on)
    try:
        return list(itertools.chain(filter(None, turn_off), read, filter(None, turn_on)))
    finally:
        list(turn_on)  # after an error


def _current_frames() -> Iterator[dict[int, FrameType]]:
    return itertools.starmap(sys._current_frames, [()])


def innermost_frames() -> dict[int, FrameType]:
    """Returns `sys._current_frames()`, which must never be called directly."""
    return _call_without_collecting(_current_frames())[0]


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def native_ids() -> dict[int, int]:
    """Returns the kernel's id of each thread that is in Python code, by its `ident`."""
    if sys.version_info >= (3, 8):
        # The stand-in for a thread that native code has started outlives it, and the ident may be used again.
        started = [thread for thread in threading.enumerate() if not is_foreign(thread)]
        known = {thread.ident: thread.native_id for thread in started if thread.ident and thread.native_id}
        # After a fork, as under `hvdsafe run`, Python may still give the id that the main thread had in the parent.
        if innermost_frames().keys() <= known.keys() and all(map(is_alive, known.values())):
            return known
    # Asking for the clock of an ended thread can crash, so listing and asking are one call.
    idents, again = itertools.tee(itertools.chain.from_iterable(_current_frames()))
    clocks = _call_without_collecting(zip(idents, map(time.pthread_getcpuclockid, again)))
    return {ident: _id_of_clock(clock) for ident, clock in clocks}


def _id_of_clock(clock: int) -> int:
    # The id of a thread's CPU clock is made of the thread's own.
    return ~(clock >> 3)


def cpu_nanoseconds(native_id: int) -> int:
    """Returns the CPU time of a thread of this process. Raises OSError if it has ended."""
    return time.clock_gettime_ns(~native_id << 3 | _CPU_CLOCK_OF_A_THREAD)


def is_alive(native_id: int) -> bool:
    try:
        cpu_nanoseconds(native_id)
    except OSError:
        return False
    return True
