"""What the leader does for a job that it lets run: it warns, and answers the command line."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping
from typing import Any

from hvdsafe.diagnosis import deadlines, time_limits, warnings
from hvdsafe.diagnosis.refine import by_stacks
from hvdsafe.diagnosis.roles import Job
from hvdsafe.diagnosis.rules import diagnose
from hvdsafe.diagnosis.slow_spells import SlowSpells
from hvdsafe.jobdir.requests import Kind
from hvdsafe.jobdir.snapshots import Snapshots
from hvdsafe.link import topology
from hvdsafe.metrics import figures
from hvdsafe.model.causes import Cause, Traits
from hvdsafe.model.evidence import Evidence
from hvdsafe.model.stages import Pacer, Stage, Steps
from hvdsafe.model.verdict import Spared, Verdict
from hvdsafe.monitor.assignment import CurrentAssignment
from hvdsafe.monitor.lead.announcer import Announcer
from hvdsafe.monitor.lead.inquiry import Inquiry
from hvdsafe.monitor.lead.output import Output
from hvdsafe.report import build, headline, stall
from hvdsafe.util import codec, debug


def _why_spared(job: Job) -> str:
    """Returns the reason if the job lives on past its limit, and otherwise nothing."""
    decision = diagnose(job)
    return decision.reason if isinstance(decision, Spared) and decision.working else ""


class Adviser:
    def __init__(
        self, assignment: CurrentAssignment, inquiry: Inquiry, output: Output, announcer: Announcer, pacer: Pacer
    ) -> None:
        self._assignment, self._inquiry, self._output, self._pacer = assignment, inquiry, output, pacer
        self._announcer = announcer
        self._began_at = pacer.now()
        self._warned_at_quiet = 0.0  # how long the job had been quiet at the last warning of this stall
        self._owes_suspect = self._has_told_of_sparing = False
        self._next_stall_at = -math.inf
        self.is_told_to_end = False  # by `hvdsafe abort`
        self._spells = SlowSpells()
        self._said: set[warnings.Notice] = set()
        self._answered: collections.deque[str] = collections.deque(maxlen=64)

    def warn(self, job: Job) -> Steps[None]:
        assignment = self._assignment()
        self._announcer.note_progress(job)
        yield from self._tell_of_sparing(job)
        if self._stall_is_due(job) and assignment.speaks_for_the_job:
            self._pacer.enter(Stage.ADVISING)
            yield from self._inquiry.poll()
            job = self._inquiry.job()
            if self._stall_is_due(job) and isinstance(diagnose(job), Spared):
                yield from self._warn_of_stall(job)
        yield from self._tell_of_slowness(job)
        for kind, notice in self._notices(job).items():
            if kind not in self._said:
                self._said.add(kind)
                yield from self._pacer.result_of(self._output.say(notice))

    def _warn_of_stall(self, own: Job) -> Steps[None]:
        job, evidence = yield from self._with_other_ranks(own)
        quiet, warn_after = deadlines.quiet_for(job), self._assignment().options.warn_after
        if quiet < warn_after:  # before the monitors have met, only the files show that another rank is at work
            self._next_stall_at = own.now + warn_after - quiet
            return
        self._warned_at_quiet = deadlines.quiet_for(own)
        evidence.update((yield from self._inquiry.glance()))
        verdict = by_stacks(warnings.suspicion(job), job, evidence)
        evidence = yield from self._inquiry.look_closer(evidence, verdict.named[:1])
        self._owes_suspect = not warnings.names_a_suspect(job, verdict)
        end = self._ending(self._inquiry.job())
        yield from self._tell_of_stall(stall.warning(verdict, job, evidence, quiet, end), verdict, job, evidence, end)

    def _with_other_ranks(self, job: Job) -> Steps[tuple[Job, dict[int, Evidence]]]:
        """Adds what the job's folder has, for a monitor that has not met the others."""
        assignment = self._assignment()
        if assignment.is_linked:
            return job, {}
        others = (yield from self._pacer.result_of(self._output.read_snapshots(job.now))) or Snapshots()
        return others.complete(job, job.states[assignment.rank]), dict(others.evidence)

    def _ending(self, job: Job) -> stall.Ending:
        return stall.ending(job, ends_job=self._assignment().options.action == "abort")

    def _tell_of_sparing(self, job: Job) -> Steps[None]:
        """Says why the job is spared, once in each stall."""
        if time_limits.stalled_for(job) < deadlines.quiet_limit(job)[0]:
            self._has_told_of_sparing = False
        elif not self._has_told_of_sparing and _why_spared(job):
            self._pacer.enter(Stage.ADVISING)
            yield from self._inquiry.poll()
            job = self._inquiry.job()
            spared = diagnose(job)
            if isinstance(spared, Spared) and spared.working:
                self._has_told_of_sparing = True
                verdict, evidence = Verdict(Cause.LATE, spared.working, ""), (yield from self._inquiry.glance())
                text = f"{spared.reason} {stall.place_of(verdict, job, evidence)}".rstrip()
                yield from self._tell_of_stall(text, verdict, job, evidence, self._ending(job))

    def _tell_of_stall(
        self, text: str, verdict: Verdict, job: Job, evidence: Mapping[int, Evidence], end: stall.Ending
    ) -> Steps[None]:
        named, is_named = verdict.named, warnings.names_a_suspect(job, verdict)
        self._announcer.stall(
            text, job, named, is_named, where=headline.where(verdict, job, evidence), ends_at=end.time
        )
        yield from self._pacer.result_of(self._output.warn(text))

    def _tell_of_slowness(self, job: Job) -> Steps[None]:
        warn_after = self._assignment().options.warn_after
        change = self._spells.update(job.now, job.states, warn_after) if math.isfinite(warn_after) else None
        if change is not None:
            self._announcer.slowness(change, job)
            say = self._output.warn if change.is_slow else self._output.say
            yield from self._pacer.result_of(say(change.headline))

    def show_metrics(self, job: Job) -> None:
        """Shows them from rank 0 alone, so that one host has the port and the file."""
        assignment = self._assignment()
        is_wanted = assignment.options.metrics_file or assignment.options.metrics_port
        if is_wanted and assignment.is_linked and assignment.rank == 0:
            with debug.ignoring(Exception):  # no reason to stop judging
                self._output.show_metrics(figures.of_job(job, self._slow_ranks))

    @property
    def _slow_ranks(self) -> tuple[int, ...]:
        return () if self._spells.current is None else self._spells.current.ranks

    def _stall_is_due(self, job: Job) -> bool:
        if job.now < self._next_stall_at:
            return False
        if self._has_told_of_sparing and any(map(job.spins, job.present)):
            return False  # a native computation counts as life only at each examination
        quiet = deadlines.quiet_for(job)
        if quiet < self._assignment().options.warn_after:
            self._warned_at_quiet, self._owes_suspect = 0.0, False
            return False
        # A monitor without a link takes all others for lost.
        may_name = self._owes_suspect and self._assignment().is_linked
        return quiet >= 3 * self._warned_at_quiet or (
            may_name and warnings.names_a_suspect(job, warnings.suspicion(job))
        )

    def _notices(self, job: Job) -> dict[warnings.Notice, str]:
        assignment = self._assignment()
        notices = warnings.gpu_warnings(job) if assignment.rank == 0 else {}  # a standby would repeat them
        notices.update(warnings.sensor_warnings(job))
        if assignment.rank == 0:
            notices.update(warnings.backend_timeout_warnings(job))
        is_settled = assignment.is_linked and job.now - self._began_at > job.limits.silence
        if is_settled and topology.is_hub(assignment.rank, assignment.size):
            notices.update(warnings.link_warnings(job))
        return notices

    def answer_requests(self) -> Steps[None]:
        for request in self._output.pending_requests():
            if request.id not in self._answered:
                self._answered.append(request.id)
                self._pacer.enter(Stage.ADVISING)
                self.is_told_to_end |= request.kind is Kind.ABORT
                answer = yield from self._answer(request.kind)
                yield from self._pacer.result_of(self._output.reply(request, answer))

    def _answer(self, kind: Kind) -> Steps[dict[str, Any]]:
        yield from self._inquiry.poll()
        own = self._inquiry.job()
        job, _ = yield from self._with_other_ranks(own)
        awaited = warnings.awaited(job)
        ranks = [build.rank_entry(job, state) for state in job.states]
        answer = {**self._assignment().about, "awaited": awaited, "spared": _why_spared(job), "ranks": ranks}
        stalled = time_limits.longest_stall(own)
        if stalled:
            end = self._ending(own)
            answer["stall"] = {"seconds": round(stalled, 1), "seconds_left": end.seconds, "ends_at": end.time}
            answer["stall"]["text"] = stall.status_line(own, stalled, end)
        if self._spells.current is not None:
            answer["slow"] = {"ranks": self._slow_ranks, "text": self._spells.current.headline}
        if kind is Kind.DUMP:
            evidence = yield from self._inquiry.collect_from_all(Traits(), patience=2.0)
            # Where no rank stands out, equal Python stacks hide the culprit, and only native stacks can show it.
            suspicion = warnings.suspicion(job)
            suspects = awaited or suspicion.named
            evidence = yield from self._inquiry.collect_in_depth(evidence, suspects, Traits())
            answer["stacks"] = codec.encode(build.group_stacks(evidence, first=set(awaited)))
            answer["missing"] = sorted({note for found in evidence.values() for note in found.missing})
        return answer
