"""Reads what the rank has written to stderr, from the relay's copy or the log file. The rank never waits for this."""

from __future__ import annotations

import os
import select
import stat
import threading
import time
from typing import Callable

from hvdsafe.model.messages import Descriptors
from hvdsafe.supervisor import stderr_relay
from hvdsafe.util import debug, linux

_MOST_AT_ONCE = 1 << 18  # of a flood, only the latest part is read


class StderrReader:
    def __init__(self, descriptors: Descriptors, is_wanted: bool, on_chunk: Callable[[bytes], None]) -> None:
        self._pipe, self._copy, self._on_chunk = descriptors.stderr_pipe, descriptors.stderr_copy, on_chunk
        self._file: int | None = None
        self._lock = threading.Lock()
        with debug.ignoring(OSError):
            if is_wanted and self._copy is None and stat.S_ISREG(os.fstat(2).st_mode):
                self._file = os.open("/proc/self/fd/2", os.O_RDONLY)
        # A file may begin with the log of an earlier job.
        self._position = 0 if self._file is None else os.fstat(self._file).st_size

    def follow(self, pause: Callable[[], float]) -> None:
        while self._file is not None or self._copy is not None:
            self.catch_up()
            time.sleep(pause())

    def catch_up(self) -> None:
        """Reads the new output. It may block, as a log on a dead mount would."""
        with self._lock, debug.ignoring(OSError):
            if self._copy is not None:
                start, end = self._unread(stderr_relay.count_copied(self._copy))
                chunk = stderr_relay.read_copy(self._copy, start, end) if end > start else b""
            elif self._file is not None:
                start, end = self._unread(os.fstat(self._file).st_size)
                chunk = os.pread(self._file, end - start, start)
            else:
                return
            if chunk:
                self._on_chunk(chunk)

    def _unread(self, end: int) -> tuple[int, int]:
        start, self._position = max(min(self._position, end), end - _MOST_AT_ONCE), end
        return start, end

    def await_relay(self, seconds: float) -> None:
        """Waits until all that the rank has written has been passed on."""
        if self._pipe is not None:
            linux.await_empty(self._pipe, seconds)

    def keep_relay_running(self) -> None:
        """Replaces a relay that has died. The rank cannot: it may hold the GIL while it waits for room in the pipe."""
        pipe, copy = self._pipe, self._copy
        if pipe is None or copy is None:
            return
        while True:
            time.sleep(0.5)  # for a new relay to take its lock
            stderr_relay.await_end_of_relay(copy)
            if linux.pipe_events(pipe) == select.POLLHUP:
                return
            debug.log("the relay of stderr has gone; starting another")
            try:
                stderr_relay.start(pipe, copy)
            except OSError as error:  # such as at the limit on processes
                debug.ignored(error)
                with debug.ignoring(OSError):
                    stderr_relay.relay(pipe, copy)
