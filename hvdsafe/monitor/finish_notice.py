"""Sends the event `finished`, once, from the monitor of rank 0. A job without receivers pays nothing for it."""

from __future__ import annotations

import time
from typing import Callable

from hvdsafe.diagnosis import finish
from hvdsafe.monitor.assignment import CurrentAssignment
from hvdsafe.monitor.lead.leader import Leader

_FOR_STRAGGLERS = 3.0  # two looks of their monitors


class FinishNotice:
    def __init__(self, assignment: CurrentAssignment, leader: Callable[[], Leader]) -> None:
        self._assignment, self._leader = assignment, leader
        self._began_at, self._is_settled = time.monotonic(), False

    def cancel(self) -> None:
        self._is_settled = True

    @property
    def is_undecided(self) -> bool:
        """The monitor must stay and see how the other ranks end."""
        return self._is_owed() and finish.is_undecided(self._leader().job())

    def await_stragglers(self) -> None:
        """Blocks for a moment, in a monitor that will not outlive its rank."""
        deadline = time.monotonic() + _FOR_STRAGGLERS
        while self._is_owed() and finish.has_stragglers(self._leader().job()) and time.monotonic() < deadline:
            time.sleep(0.05)

    def send_if_true(self) -> None:
        if self._is_owed() and finish.has_ended_well(self._leader().job()):
            self._is_settled = True
            self._leader().announce_finish(time.monotonic() - self._began_at)

    def _is_owed(self) -> bool:
        assignment = self._assignment()
        return (
            assignment.rank == 0 and assignment.is_linked and bool(assignment.receivers.names) and not self._is_settled
        )
