"""Keeps the monitor's probes and the program's graph captures apart.

A wait for a whole context invalidates every capture in it, and the driver cannot tell whether there is one.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator

_LONGEST_PROBE = 60.0


class Captures:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._graphs: weakref.WeakSet[object] = weakref.WeakSet()
        self._probes = 0

    def begin(self, graph: object) -> None:
        """Waits for the probes that are under way."""
        with self._changed:
            self._graphs.add(graph)
            self._changed.wait_for(lambda: not self._probes, _LONGEST_PROBE)

    def end(self, graph: object) -> None:
        with self._changed:
            self._graphs.discard(graph)

    @contextlib.contextmanager
    def held_off(self) -> Iterator[bool]:
        """Keeps captures from beginning. Yields False if it is too late for that."""
        with self._changed:
            is_held = not self._graphs
            self._probes += 1
        try:
            yield is_held
        finally:
            with self._changed:
                self._probes -= 1
                self._changed.notify_all()


captures = Captures()
