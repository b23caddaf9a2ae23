"""Keeps the batches that a loop has taken from an iterator and not used, for the next loop over the same iterator."""

from __future__ import annotations

import sys
import weakref
from typing import Any

_batches: dict[int, list[Any]] = {}  # by the id of the iterator
_held: dict[int, object] = {}  # iterators that take no weak reference, so that their ids stay theirs


def _return_self(self: object) -> object:
    return self


def only_goes_forward(batches: object, iterator: object) -> bool:
    """Returns whether `iterator`, which `iter(batches)` has given, is known not to start again at the next `iter`.

    A generator or a built-in iterator cannot. Many loaders written in Python rewind theirs in `__iter__`.
    """
    if not hasattr(getattr(type(iterator), "__next__", None), "__code__"):
        return True
    code = getattr(getattr(type(batches), "__iter__", None), "__code__", None)
    return code is not None and code.co_code == _return_self.__code__.co_code


def keep(iterator: object, batches: list[Any]) -> None:
    _batches[id(iterator)] = batches
    try:
        weakref.finalize(iterator, _batches.pop, id(iterator), None).atexit = False
    except TypeError:
        _held[id(iterator)] = iterator


def take(iterator: object) -> list[Any]:
    _held.pop(id(iterator), None)
    return _batches.pop(id(iterator), [])


def forget_abandoned() -> None:
    """Drops the iterators that the program no longer has, since they may hold a loader's processes."""
    for key in list(_held or ()):  # Python clears it as it exits
        if sys.getrefcount(_held.get(key)) <= 2:  # ours, and the argument
            _held.pop(key, None)
            _batches.pop(key, None)
