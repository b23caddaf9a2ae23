"""Ends a rank and its descendants. Nothing that may block comes before the rank's end."""

from __future__ import annotations

import signal
import time
from collections.abc import Sequence

from hvdsafe.launchers import launcher
from hvdsafe.launchers.description import FailureNote
from hvdsafe.link.control import Control
from hvdsafe.model.evidence import Evidence, RescueAttempt, RescueOutcome
from hvdsafe.model.messages import Descriptors, Ping, Save, Saved, WrapUp
from hvdsafe.model.state import Phase, RankState
from hvdsafe.monitor.descendants import Descendants
from hvdsafe.monitor.watch.process import RankProcess
from hvdsafe.monitor.watch.watcher import Watcher
from hvdsafe.record import exit_switch
from hvdsafe.util import debug, linux, threads
from hvdsafe.util.processes import kill_all
from hvdsafe.util.text import printable

RELEASE_LIMIT = 90.0  # the driver can take half a minute to release pinned memory
_EXIT_WAIT = 1.0
_GIL_WAIT = 2.0
_CHECKS = 5.0  # of the state before a save, and of the files after it
_FAMILY_LIMIT = 0.5
_FOR_THE_OTHER_RANKS = 0.5
_SEARCH_LIMIT = 3.0


def save(watcher: Watcher, control: Control, order: Save) -> Evidence:
    if control.ask_within(_GIL_WAIT, Ping(), Ping) is None:
        return Evidence(rescue=RescueAttempt(RescueOutcome.FAILED, "it cannot run Python, or has ended"))
    answer = control.ask_within(order.patience + watcher.facts.rescue_seconds + _CHECKS, order, Saved)
    return Evidence(rescue=answer.attempt if answer else None)


def wrap_up(watcher: Watcher, control: Control, order: WrapUp) -> None:
    """Lets the rank run its callbacks and flush its output. One that has failed then goes on to its exit handlers."""
    state = watcher.state
    if state.dead or state.stopped or state.phase is Phase.FINALIZING:
        return
    can_run = control.ask_within(0.3, Ping(), Ping) is not None
    done = control.ask(order, Ping)
    if can_run:
        threads.finishes(done, (order.seconds if watcher.facts.has_callbacks else 0.0) + 0.5)


def tell_launcher(order: WrapUp, state: RankState) -> None:
    """Gives the launcher the reason for the rank's end, so that its summary names the culprit. Raises OSError."""
    failed_on = time.time()
    if state.rank in order.culprits:
        # The root cause is the earliest failure, in whole seconds. The culprit's began when it left the others.
        failed_on -= state.seen_at - max(state.pace.synced_at, state.pace.phase_at) + 1
    report = f"Full report: {order.report}" if order.report else "The report is in the log above."
    summary = printable(f"hvdsafe ended the job. {order.summary} {report}")
    launcher.note_failure(FailureNote(summary, order.headline or summary, failed_on))


def tell_logs(order: WrapUp, paths: Sequence[str]) -> None:
    """Adds the report's first lines to a toolkit's own log files. Raises OSError."""
    for path in paths:
        with open(path, "a", encoding="utf-8", errors="backslashreplace") as log:
            log.write(order.headline)


class Terminator:
    def __init__(self, process: RankProcess, descriptors: Descriptors, descendants: Descendants) -> None:
        self._process, self._descriptors, self._descendants = process, descriptors, descendants
        self.connections: list[int] = []  # of the rank's, which stay open for as long as this process lives

    def end(self, status: int, kills_descendants: bool) -> bool:
        """Returns False if the rank outlives SIGKILL, as in a wedged driver."""
        if self._descriptors.mailbox is not None:
            self._hide_the_end_from_peers()
        # Once the rank has gone, its children are no longer known as such.
        family = threads.run_within("family", _FAMILY_LIMIT, self._descendants.family) if kills_descendants else None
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
        if self._descriptors.launcher_socket is not None:
            # Once our copy of the PMI socket closes, MPICH's launcher kills the ranks that are left, and reports that.
            time.sleep(_FOR_THE_OTHER_RANKS)
        return self._process.wait_for_death(RELEASE_LIMIT)

    def end_through_launcher(self, status: int) -> None:
        """Has the other ranks killed, where the launcher cannot be relied on to do so by itself."""
        if self._descriptors.launcher_socket is not None:
            launcher.abort_job(self._descriptors.launcher_socket, status)

    def _hide_the_end_from_peers(self) -> None:
        # Open MPI aborts in a rank whose peer's connection closes, and its status may reach the launcher first.
        self.connections = threads.run_within("copy", _FAMILY_LIMIT, self._process.copy_connections) or []
        to_peers = launcher.connections_to_peers(self.connections)
        if to_peers and not threads.run_within("above", _FAMILY_LIMIT, self._sees_launcher):
            # The rank has a container of its own, whose end kills this process and so closes the copies.
            for connection in to_peers:
                linux.drop_incoming_packets(connection)
            time.sleep(_FOR_THE_OTHER_RANKS)

    def _sees_launcher(self) -> bool:
        return launcher.process_above(self._process.pid) is not None

    def kill_descendants(self) -> list[str]:
        """Returns their names."""
        return threads.run_within("kill", _SEARCH_LIMIT, self._descendants.kill_marked) or []
