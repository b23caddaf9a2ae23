"""Keeps the one verdict on a rank's liveness: its kind of waiting, since when, and why. The time is passed in."""

from __future__ import annotations

from hvdsafe.diagnosis.waiting import Finding
from hvdsafe.model.state import NEVER, Liveness, Waiting


class LivenessTracker:
    def __init__(self, now: float) -> None:
        self.alive_at = now
        self._advanced_at = self._examined_at = NEVER
        self._last_work = self._examined = Finding(Waiting.BLOCKED)
        self._failed_sensor = ""

    def restart_clock(self, at: float) -> None:
        """Starts the time of being blocked anew without claiming any work, as a new phase does."""
        self.note_work(at, Finding(Waiting.BLOCKED))

    def note_work(self, at: float, finding: Finding) -> None:
        self._failed_sensor = finding.failed_sensor or self._failed_sensor
        if finding.waiting is Waiting.ADVANCING:
            self._advanced_at = max(self._advanced_at, at)
        if at > self.alive_at:
            self.alive_at, self._last_work = at, finding

    def note_examination(self, at: float, finding: Finding | None) -> None:
        """`finding` is None if there was nothing left to examine."""
        self._examined_at, self._examined = at, finding or Finding(Waiting.BLOCKED)
        if self._examined.waiting is not Waiting.BLOCKED:
            self.note_work(at, self._examined)

    def shift(self, seconds: float) -> None:
        """Leaves out that much time, in which the rank was stopped."""
        self.alive_at += seconds
        self._advanced_at += seconds

    def liveness(self, now: float, stalled_since: float, is_declared: bool, spins: bool, hold: float) -> Liveness:
        """Returns the verdict. Work is seen only now and then, so its kind stands for `hold` seconds after that."""
        work = self._last_work if self.alive_at > stalled_since else Finding(Waiting.BLOCKED)
        was_seen_waiting = self._examined_at > max(stalled_since, self.alive_at)
        waiting = work.waiting if now - self.alive_at < hold else Waiting.BLOCKED
        if is_declared:
            waiting = Waiting.DECLARED
        elif spins and not was_seen_waiting and waiting is not Waiting.ADVANCING:
            waiting = Waiting.OPAQUE
        # The time of opaque work runs on through its pauses. Only progress or real data start it anew.
        since = max(stalled_since, self.alive_at if waiting is Waiting.BLOCKED else self._advanced_at)
        has_endless_input = spins and self._examined.has_endless_input and self._examined_at > stalled_since
        return Liveness(
            waiting, since, work.reason, self.alive_at, spins, self._examined_at, has_endless_input, self._failed_sensor
        )
