"""Finds and kills the processes that a rank has started, also those that have left its session or lost their parent."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from hvdsafe.monitor.watch.process import RankProcess
from hvdsafe.util import debug, linux
from hvdsafe.util.processes import kill_all, with_descendants
from hvdsafe.util.spawn import OWNER_VARIABLE


class Descendants:
    """Any search may block, for as long as a process whose environment it reads does."""

    def __init__(self, process: RankProcess, record: int, owner: str) -> None:
        self._process, self._record, self._owner = process, record, owner
        self._spared = {process.pid, os.getpid()}

    def family(self) -> set[psutil.Process]:
        """Returns those that the kernel still knows as the rank's."""
        return set() if self._process.look().is_dead else self._below(self._process.pid)

    def marked(self) -> Iterator[set[psutil.Process]]:
        """Yields orphans too: a forked one still holds the record, and an executed one has our variable."""
        for is_marked in (self._holds_record, self._has_variable):  # the one that can block comes second
            for pid in set(psutil.pids()) - self._spared:
                if is_marked(pid):
                    yield self._below(pid)

    def kill_marked(self) -> list[str]:
        """Returns the names of those that it has killed."""
        killed: dict[psutil.Process, str] = {}
        for _ in range(5):  # one may have forked while we looked
            before = len(killed)
            for found in self.marked():
                killed.update({process: name_of(process) for process in found - killed.keys()})
                kill_all(found)
            if len(killed) == before:
                break
        return [name for name in killed.values() if name]

    def _below(self, pid: int) -> set[psutil.Process]:
        return {process for process in with_descendants([pid]) if process.pid not in self._spared}

    def _holds_record(self, pid: int) -> bool:
        ours, theirs = (f"/proc/{owner}/fd/{self._record}" for owner in ("self", pid))
        with debug.ignoring(OSError):
            # The names are compared first, because a stat of someone else's file may hang on a dead mount.
            return os.readlink(theirs) == os.readlink(ours) and os.path.samefile(theirs, ours)
        return False

    def _has_variable(self, pid: int) -> bool:
        with debug.ignoring(OSError):
            return f"{OWNER_VARIABLE}={self._owner}\0".encode() in Path(f"/proc/{pid}/environ").read_bytes()
        return False


def name_of(process: psutil.Process) -> str:
    """Returns nothing for one that has ended, or is a helper of ours that process 1 of a container has adopted."""
    with debug.ignoring(psutil.Error):
        if process.status() != psutil.STATUS_ZOMBIE and process.name() != linux.HELPER_NAME:
            return f"process {process.pid} ({process.name()})"
    return ""
