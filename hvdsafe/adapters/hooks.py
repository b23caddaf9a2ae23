"""The one wrapper through which hvdsafe sees a framework's calls, and what happens where it does not fit."""

from __future__ import annotations

import ctypes
import enum
import functools
import sys
from concurrent.futures import Future
from time import monotonic_ns
from typing import Any, Callable, NamedTuple, Optional, Tuple

from hvdsafe.adapters import error_text
from hvdsafe.model.state import Doing
from hvdsafe.record.layout import COLLECTIVE, ENTERED_AT, Activity
from hvdsafe.record.stopwatch import stopwatch
from hvdsafe.record.writer import recorder
from hvdsafe.util import debug, threads

# Given a call's positional arguments, says what it does; None if it only builds a graph.
Describe = Callable[[Tuple[Any, ...]], Optional[Activity]]

_MARK = "_hvdsafe_hook"
_SIDE_WORK_LIMIT = 5.0
# What goes wrong when a framework's insides are not as expected.
MISFITS = (AttributeError, ImportError, KeyError, IndexError, TypeError, ValueError)

_side_work: list[Callable[[], None]] = []


class Fit(enum.Enum):
    FULL = "full"
    COARSE = "coarse"  # calls are seen from outside
    BLIND = "blind"  # calls are not seen
    ABSENT = "absent"  # this version has no such thing


class Hook(NamedTuple):
    name: str
    install: Callable[[], None]
    loss: str  # what it means for the user if `install` does not fit
    # Watches the public entry instead, and calls its argument whenever the program goes through that.
    install_coarse: Callable[[Callable[[], None]], None] | None = None


def install(hook: Hook, on_coarse_use: Callable[[], None]) -> Fit:
    with debug.ignoring(*MISFITS):
        hook.install()
        return Fit.FULL
    if hook.install_coarse is None:
        return Fit.BLIND
    with debug.ignoring(*MISFITS):
        hook.install_coarse(on_coarse_use)
        return Fit.COARSE
    return Fit.ABSENT


def hide_frame(error: BaseException) -> None:
    """Drops the calling frame from the traceback. A bare `raise` must follow."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
    if sys.version_info < (3, 11):  # a bare raise takes the traceback from the thread, not from the exception
        parts = [ctypes.py_object(part) for part in (type(error), error, error.__traceback__)]
        for part in parts:
            ctypes.pythonapi.Py_IncRef(part)
        ctypes.pythonapi.PyErr_SetExcInfo(*parts)


def is_hooked(function: object) -> bool:
    return getattr(function, _MARK, False) is True


def mark(hook: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    functools.update_wrapper(hook, original, updated=())
    setattr(hook, _MARK, True)
    return hook


def watch(owner: object, name: str, describe: Describe, fallback: Activity) -> None:
    """Records each call of `owner.name` as the activity that `describe` makes of it, or `fallback` if that fails."""
    original = getattr(owner, name)
    if not is_hooked(original):
        setattr(owner, name, watched(original, describe, fallback))


def watch_coarsely(owner: object, name: str, activity: Activity, on_use: Callable[[], None]) -> None:
    def describe(_: tuple[Any, ...]) -> Activity:
        on_use()
        return activity

    watch(owner, name, describe, activity)


def watched(original: Callable[..., Any], describe: Describe, fallback: Activity) -> Callable[..., Any]:
    vote = Doing.VOTE  # looking a member up costs as much as the rest of the test

    def hook(*arguments: Any, **keywords: Any) -> Any:
        slot = recorder.thread.slot
        outer = slot.current
        try:
            # One of our own votes, carried by Horovod, stays a vote.
            activity = outer if outer.doing is vote else describe(arguments)
        except Exception as error:  # noqa: BLE001 - a name for the report is never worth the user's call
            debug.ignored(error)
            activity = fallback
        side_work = None
        if activity is not None:
            if recorder.observer:
                recorder.observer.note_entry(slot, activity, arguments)
            if stopwatch.owner is slot.words:
                stopwatch.switch(outer, activity)
            slot.current = activity  # slot.enter(), without the cost of a call
            slot.words[ENTERED_AT] = monotonic_ns()
            slot.frame[:] = activity.encoded
            if _side_work and activity.traits & COLLECTIVE:
                side_work = _start_side_work()
        try:
            result = original(*arguments, **keywords)
        except BaseException as error:
            if activity is not None:
                note_error(error, activity.name)  # first, so that the record names the call at every moment
                slot.fail(outer)
            hide_frame(error)
            raise
        if side_work is not None:
            threads.finishes(side_work, _SIDE_WORK_LIMIT)
        if activity is not None:
            slot.finish(outer)
        return result

    vars(hook)["autograph_info__"] = None  # keeps AutoGraph from converting the hook
    return mark(hook, original)


def note_error(error: BaseException, call: str = "") -> None:
    is_end_of_data = isinstance(error, StopIteration) or type(error).__name__ == "OutOfRangeError"
    if isinstance(error, Exception) and not is_end_of_data:
        with debug.ignoring(Exception):  # the program must get its own error
            recorder.note_error(error_text.describe(error), call)


def time_calls(owner: object, name: str, begin: Callable[[tuple[Any, ...]], Callable[[], None]]) -> None:
    """Wraps calls that only the stopwatch needs.

    `begin` gets the positional arguments, and gives what to call after.
    """
    original = getattr(owner, name)

    def hook(*arguments: Any, **keywords: Any) -> Any:
        end = begin(arguments)
        try:
            return original(*arguments, **keywords)
        except BaseException as error:
            hide_frame(error)
            raise
        finally:
            end()

    vars(hook)["autograph_info__"] = None
    if not is_hooked(original):
        setattr(owner, name, mark(hook, original))


def run_beside_next_collective(work: Callable[[], None]) -> None:
    """Schedules work that needs all ranks.

    It gets a thread of its own, and that collective then waits for it briefly.
    """
    _side_work[:] = [work]


def _start_side_work() -> Future[None] | None:
    try:
        work = _side_work.pop()
    except IndexError:  # another thread was first
        return None
    return threads.start("meet", work)


class Passthrough:
    """Stands for a module in one importer's namespace, so that a hook affects that importer alone."""

    def __init__(self, module: object) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
