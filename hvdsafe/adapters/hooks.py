"""The one wrapper through which hvdsafe sees a framework's calls."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any, Callable

from hvdsafe.record.layout import Activity, Doing
from hvdsafe.record.writer import recorder

_MARK = "_hvdsafe_hook"
# What goes wrong when a framework's insides are not as expected.
MISFITS = (AttributeError, ImportError, KeyError, IndexError, TypeError, ValueError)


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


def watch(owner: object, name: str, describe: Callable[[tuple[Any, ...]], Activity], fallback: Activity) -> None:
    """Records each call of `owner.name` as the activity that `describe` makes of its positional arguments."""
    original = getattr(owner, name)
    if is_hooked(original):
        return

    vote = Doing.VOTE  # looking a member up costs as much as the rest of the test

    def hook(*arguments: Any, **keywords: Any) -> Any:
        slot = recorder.thread.slot
        outer = slot.current
        try:
            # One of our own votes, carried by Horovod, stays a vote.
            activity = outer if outer.doing is vote else describe(arguments)
        except Exception:  # noqa: BLE001 - a name for the report is never worth the user's call
            activity = fallback
        slot.current = activity  # slot.enter(), without the cost of a call
        slot.frame[:] = activity.encoded
        try:
            result = original(*arguments, **keywords)
        except BaseException as error:
            slot.fail(outer)
            hide_frame(error)
            raise
        slot.finish(outer)
        return result

    setattr(owner, name, mark(hook, original))


class Passthrough:
    """Stands for a module in one importer's namespace, so that a hook affects that importer alone."""

    def __init__(self, module: object) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
