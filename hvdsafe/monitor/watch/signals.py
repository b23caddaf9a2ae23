"""The signals that the rank's Python handlers get. Python writes a byte for each to a pipe."""

from __future__ import annotations

import os
import threading

from hvdsafe.util.linux import ASKED_TO_END


class HandledSignals:
    """Any thread may use it."""

    def __init__(self, pipe: int) -> None:
        self._pipe, self._lock = pipe, threading.Lock()
        self._count, self._was_asked_to_end = 0, False

    def count(self) -> int:
        with self._lock:
            try:
                numbers = os.read(self._pipe, 1 << 16)
            except BlockingIOError:
                return self._count
            self._count += len(numbers)
            self._was_asked_to_end |= not ASKED_TO_END.isdisjoint(numbers)
            return self._count

    def take_request_to_end(self) -> bool:
        """Returns whether one has come since the last call."""
        self.count()
        with self._lock:
            was_asked, self._was_asked_to_end = self._was_asked_to_end, False
        return was_asked
