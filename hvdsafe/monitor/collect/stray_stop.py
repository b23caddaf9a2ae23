"""Resumes a rank that pystack has left stopped, and leaves one alone that somebody else has stopped.

Attaching sends each thread a SIGSTOP. If another signal reaches the thread first, pystack takes that for it. The real
one then stops the whole rank once pystack has gone. With a timer of 1 ms, that happened once in a hundred times.
"""

from __future__ import annotations

import os
import re
import signal

from hvdsafe.model.state import Held
from hvdsafe.monitor.watch import procfs
from hvdsafe.monitor.watch.process import RankProcess
from hvdsafe.util import debug

_STOPPED, _TRACED = "T", "t"


class StrayStop:
    """Tells a stop that pystack has left from another's. Make it before pystack starts."""

    def __init__(self, process: RankProcess) -> None:
        self._process = process
        self._has_seen_stop = False
        self._is_stopped_by_another = process.look().held is Held.STOPPED

    def look(self) -> None:
        """Notes whether somebody else has stopped the rank. Call it often while pystack runs."""
        status = self._status(self._process.pid)
        # Another's SIGSTOP has effect before pystack attaches. After that, it waits in the queue of the whole process.
        if (self._has_seen_stop and _state(status) == _TRACED) or procfs.has_signal(status, "ShdPnd", signal.SIGSTOP):
            self._is_stopped_by_another = True
        self._has_seen_stop = self._has_seen_stop or _state(status) == _STOPPED

    def undo(self) -> None:
        """Resumes the rank if pystack, which must have ended, has left it stopped."""
        thread_ids = []
        with debug.ignoring(OSError):
            thread_ids = list(map(int, os.listdir(f"/proc/{self._process.pid}/task")))
        # In this order, since a pending signal turns into a stop.
        is_pending = any(procfs.has_signal(self._status(thread), "SigPnd", signal.SIGSTOP) for thread in thread_ids)
        has_stopped = any(_state(self._status(thread)) in (_STOPPED, _TRACED) for thread in thread_ids)
        if (is_pending or has_stopped) and not self._is_stopped_by_another:
            debug.log("pystack has left the rank stopped, so it is resumed")
            self._process.send(signal.SIGCONT)

    def _status(self, thread: int) -> str:
        return procfs.read_status(self._process.pid, thread)


def _state(status: str) -> str:
    state = re.search(r"^State:\s*(\w)", status, re.MULTILINE)
    return state[1] if state else ""
