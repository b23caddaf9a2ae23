"""Turns what the leader finds into events. However many warnings a stall gets, it is announced once, and once more if
its first event could name nobody.
"""

from __future__ import annotations

from collections.abc import Collection
from concurrent.futures import Future

from hvdsafe.diagnosis.roles import Job
from hvdsafe.diagnosis.slow_spells import Change
from hvdsafe.events import event
from hvdsafe.events.event import Kind
from hvdsafe.model.state import NEVER, Phase
from hvdsafe.model.verdict import ranks_of
from hvdsafe.monitor.assignment import CurrentAssignment
from hvdsafe.monitor.lead.output import Output
from hvdsafe.report.advice import without_pointers
from hvdsafe.report.build import Report
from hvdsafe.util.text import duration, ranks_do


class Announcer:
    def __init__(self, assignment: CurrentAssignment, output: Output) -> None:
        self._assignment, self._output = assignment, output
        self._stalled_since: float | None = None
        self._announced_at = 0.0
        self._suspects: Collection[int] = ()
        self._owes_suspect = False

    def announce(self, kind: Kind, headline: str, job: Job, ranks: Collection[int], **details: object) -> Future[None]:
        assignment = self._assignment()
        named = set(ranks)
        attempt = assignment.settings.about.environment.get("HVDSAFE_ATTEMPT", "")
        made = event.make(
            kind,
            headline,
            name=assignment.settings.about.name,
            job=assignment.folder_name,
            attempt=int(attempt) if attempt.isdecimal() else 1,
            ranks=ranks,
            hosts=[state.host for state in job.states if state.rank in named],
            **details,
        )
        return self._output.emit(made)

    def stall(self, headline: str, job: Job, suspects: Collection[int], is_named: bool, **details: object) -> None:
        """`is_named` says that the suspects stand out from the other ranks."""
        is_news = self._stalled_since is None or (self._owes_suspect and is_named)
        if is_news and self._assignment().speaks_for_the_job:
            self._stalled_since, self._announced_at, self._suspects = _moved_at(job), job.now, suspects
            self._owes_suspect = not is_named
            self.announce(Kind.STALL, headline, job, suspects, **details)

    def note_progress(self, job: Job) -> None:
        # Signs of life come and go within a stall, so only progress ends it.
        is_whole = not any(state.failed or state.process.status for state in job.states)
        if self._stalled_since is not None and _moved_at(job) > self._announced_at and is_whole:
            lost, self._stalled_since = _moved_at(job) - self._stalled_since, None
            headline = f"the job makes progress again, after {duration(lost)} without."
            self.announce(Kind.RECOVERED, headline, job, self._suspects, after=Kind.STALL.value)

    def slowness(self, change: Change, job: Job) -> None:
        if change.is_slow:
            cost = round(change.cost, 3)
            self.announce(Kind.SLOW, change.headline, job, change.ranks, cost=cost, reason=change.reason)
        else:
            self.announce(Kind.RECOVERED, change.headline, job, change.ranks, after=Kind.SLOW.value)

    def verdict(self, report: Report, path: str | None, job: Job) -> Future[None] | None:
        """The future is that of an `abort`. A job that is left running has only stalled."""
        ranks = report["culprits"] or report["suspects"]
        advice = without_pointers(report["next"])
        details = {"cause": report["cause"], "where": report["where"], "next": advice, "report": path}
        where = f" Where: {report['where']}." if report["where"] else ""
        headline = f"{report['summary']}{where} Why: {report['why']}."
        if report["action"] == "abort":
            return self.announce(Kind.ABORT, f"{headline} Ending the job.", job, ranks, **details)
        self.stall(headline, job, ranks, bool(report["culprits"]), **details)
        return None

    def finish(self, job: Job, seconds: float) -> None:
        """Says that the job has come to its end, after that long."""
        working = ranks_of(state for state in job.states if not state.finished and state.phase is Phase.RUNNING)
        headline = f"the job has finished after {duration(seconds)}."
        if working:
            headline = f"rank 0 has finished after {duration(seconds)}; {ranks_do(working, 'works', 'work')} on."
        self.announce(Kind.FINISHED, headline, job, (), seconds=round(seconds, 1))


def _moved_at(job: Job) -> float:
    # The times of a stopped rank move along with the clock.
    running = [state for state in job.states if not state.stopped]
    return max((max(state.pace.progress_at, state.pace.phase_at) for state in running), default=NEVER)
