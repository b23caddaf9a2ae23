"""Keeps a batch that a loop has taken from an iterator and not used, for the next loop over the same iterator."""

from __future__ import annotations

import sys
import weakref
from typing import Any

_batches: dict[int, Any] = {}  # by the id of the iterator
_held: dict[int, object] = {}  # iterators that take no weak reference, so that their ids stay theirs


def keep(iterator: object, batch: Any) -> None:
    _batches[id(iterator)] = batch
    try:
        weakref.finalize(iterator, _batches.pop, id(iterator), None).atexit = False
    except TypeError:
        _held[id(iterator)] = iterator


def take(iterator: object) -> list[Any]:
    """Returns the batch, if there is one."""
    _held.pop(id(iterator), None)
    return [_batches.pop(id(iterator))] if id(iterator) in _batches else []


def forget_abandoned() -> None:
    """Drops the iterators that the program no longer has, since they may hold a loader's processes."""
    for key in list(_held or ()):  # Python clears it as it exits
        if sys.getrefcount(_held.get(key)) <= 2:  # ours, and the argument
            _held.pop(key, None)
            _batches.pop(key, None)
