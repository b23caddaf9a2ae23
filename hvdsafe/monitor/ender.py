"""Ends a rank and its descendants. Nothing that may block comes before the rank's end."""

from __future__ import annotations

import os
import signal
import time
from pathlib import Path

import psutil

from hvdsafe.link.control import Control
from hvdsafe.model.evidence import Evidence, RescueAttempt, RescueOutcome
from hvdsafe.model.messages import Descriptors, Ping, Save, Saved, WrapUp
from hvdsafe.model.state import Phase
from hvdsafe.monitor.watch.process import RankProcess
from hvdsafe.monitor.watch.watcher import Watcher
from hvdsafe.record import exit_switch
from hvdsafe.util import debug, threads
from hvdsafe.util.processes import kill_all, with_descendants
from hvdsafe.util.spawn import OWNER_VARIABLE

RELEASE_LIMIT = 90.0  # the driver can take half a minute to release pinned memory
_EXIT_WAIT = 1.0
_GIL_WAIT = 2.0
_FAMILY_LIMIT = 0.5
_FOR_THE_OTHER_RANKS = 0.5
_SEARCH_LIMIT = 3.0


def save(watcher: Watcher, control: Control, order: Save) -> Evidence:
    if control.ask_within(_GIL_WAIT, Ping(), Ping) is None:
        return Evidence(rescue=RescueAttempt(RescueOutcome.FAILED, "it cannot run Python, or has ended"))
    answer = control.ask_within(order.patience + watcher.facts.rescue_seconds + 1.0, order, Saved)
    return Evidence(rescue=answer.attempt if answer else None)


def wrap_up(watcher: Watcher, control: Control, order: WrapUp) -> None:
    """Lets the rank run its callbacks and flush its output, and after an exception its exit handlers."""
    state = watcher.state
    if state.dead or state.stopped or state.phase is Phase.FINALIZING:
        return
    can_run = control.ask_within(0.3, Ping(), Ping) is not None
    done = control.ask(order, Ping)
    if can_run:
        threads.finishes(done, (order.seconds if watcher.facts.has_callbacks else 0.0) + 0.5)
    deadline = time.monotonic() + 1.0
    while watcher.facts.traceback and time.monotonic() < deadline:
        if watcher.state.dead or watcher.state.phase is Phase.FINALIZING:
            return
        watcher.look_soon()
        time.sleep(0.02)


class Ender:
    def __init__(self, process: RankProcess, descriptors: Descriptors, owner: str) -> None:
        self._process, self._descriptors, self._owner = process, descriptors, owner

    def end(self, status: int, kills_descendants: bool) -> bool:
        """False if the rank outlives SIGKILL, as in a wedged driver."""
        # Once the rank has gone, its children are no longer known as such.
        family = threads.run_within("family", _FAMILY_LIMIT, self._family) if kills_descendants else None
        switch = self._descriptors.exit_switch
        if switch is not None:
            with debug.ignoring(OSError):
                exit_switch.fire(switch, status)
            self._process.send(signal.SIGCONT)
        if switch is None or not self._process.wait_for_death(_EXIT_WAIT):
            self._process.send(signal.SIGKILL)
        if kills_descendants:
            threads.run_within("kill", _SEARCH_LIMIT, lambda: kill_all(family or ()))
            self.kill_descendants()
        if self._descriptors.pmi is not None:
            # Once our copy of the PMI socket closes, MPICH's launcher kills the ranks that are left, and reports that.
            time.sleep(_FOR_THE_OTHER_RANKS)
        return self._process.wait_for_death(RELEASE_LIMIT)

    def kill_descendants(self) -> None:
        threads.run_within("kill", _SEARCH_LIMIT, self._kill_marked)

    def _family(self) -> set[psutil.Process]:
        pids = [] if self._process.look().is_dead else [self._process.pid]
        return {process for process in with_descendants(pids) if process.pid not in (self._process.pid, os.getpid())}

    def _kill_marked(self) -> None:
        """Orphans too: one that was forked still holds the record, and one that was executed has our variable."""
        spared = {self._process.pid, os.getpid()}
        killed: set[psutil.Process] = set()
        for _ in range(5):  # one may have forked while we looked
            before = len(killed)
            # Reading an environment can block for as long as that process does, so it comes second.
            for is_marked in (self._holds_record, self._has_variable):
                for pid in set(psutil.pids()) - spared:
                    if is_marked(pid):
                        found = {process for process in with_descendants([pid]) if process.pid not in spared} - killed
                        kill_all(found)
                        killed |= found
            if len(killed) == before:
                return

    def _holds_record(self, pid: int) -> bool:
        ours, theirs = (f"/proc/{owner}/fd/{self._descriptors.record}" for owner in ("self", pid))
        with debug.ignoring(OSError):
            # The names are compared first, because a stat of someone else's file may hang on a dead mount.
            return os.readlink(theirs) == os.readlink(ours) and os.path.samefile(theirs, ours)
        return False

    def _has_variable(self, pid: int) -> bool:
        with debug.ignoring(OSError):
            return f"{OWNER_VARIABLE}={self._owner}\0".encode() in Path(f"/proc/{pid}/environ").read_bytes()
        return False
