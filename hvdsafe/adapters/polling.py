"""Waits for other ranks in a store that can only be asked."""

from __future__ import annotations

import time
from typing import Callable, TypeVar

T = TypeVar("T")
_LONGEST_NAP = 0.25


def poll(look: Callable[[], T], seconds: float) -> T:
    """Returns the first result of `look` that is not empty. Raises TimeoutError."""
    began = time.monotonic()
    while True:
        found, waited = look(), time.monotonic() - began
        if found:
            return found
        if waited > seconds:
            raise TimeoutError("not all ranks have come")
        time.sleep(min(0.002 + waited / 10, _LONGEST_NAP))
