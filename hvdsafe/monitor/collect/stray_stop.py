"""Resumes a rank that pystack has left stopped, and leaves one alone that somebody else has stopped.

Attaching sends each thread a SIGSTOP. If another signal reaches the thread first, pystack takes that for it. The real
one then stops the whole rank once pystack has gone. With a timer of 1 ms, that happened once in a hundred times.
"""

from __future__ import annotations

import os
import re
import signal
from pathlib import Path

from hvdsafe.monitor.watch.process import RankProcess
from hvdsafe.util import debug

_STOPPED, _TRACED = "T", "t"


class StrayStop:
    """Make it before pystack starts, call `look` often while that runs, and call `undo` when it has ended."""

    def __init__(self, process: RankProcess) -> None:
        self._process = process
        self._has_seen_stop = False
        self._is_stopped_by_another = _state(self._status(process.pid)) in (_STOPPED, _TRACED)

    def look(self) -> None:
        status = self._status(self._process.pid)
        # Another's SIGSTOP has effect before pystack attaches. After that, it waits in the queue of the whole process.
        if (self._has_seen_stop and _state(status) == _TRACED) or _has_stop_pending(status, "ShdPnd"):
            self._is_stopped_by_another = True
        self._has_seen_stop = self._has_seen_stop or _state(status) == _STOPPED

    def undo(self) -> None:
        thread_ids = []
        with debug.ignoring(OSError):
            thread_ids = list(map(int, os.listdir(f"/proc/{self._process.pid}/task")))
        # In this order, since a pending signal turns into a stop.
        is_pending = any(_has_stop_pending(self._status(thread), "SigPnd") for thread in thread_ids)
        has_stopped = any(_state(self._status(thread)) in (_STOPPED, _TRACED) for thread in thread_ids)
        if (is_pending or has_stopped) and not self._is_stopped_by_another:
            debug.log("pystack has left the rank stopped, so it is resumed")
            self._process.send(signal.SIGCONT)

    def _status(self, thread: int) -> str:
        with debug.ignoring(OSError):
            return Path(f"/proc/{self._process.pid}/task/{thread}/status").read_text(errors="replace")
        return ""


def _state(status: str) -> str:
    state = re.search(r"^State:\s*(\w)", status, re.MULTILINE)
    return state[1] if state else ""


def _has_stop_pending(status: str, queue: str) -> bool:
    mask = re.search(rf"^{queue}:\s*(\w+)", status, re.MULTILINE)
    return mask is not None and bool(int(mask[1], 16) >> (signal.SIGSTOP - 1) & 1)
