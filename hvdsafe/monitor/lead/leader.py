"""The state machine that judges the job. Every monitor has one, and it acts while its monitor hears no superior.

    WATCHING --> CONFIRMING --> COLLECTING --> RECHECKING --> REPORTING --> WRAPPING_UP --> ENDED
      ^  |           |                            |              |
      |  ADVISING    | fresh states clear it      | it has moved | action is warn
      +--+-----------+----------------------------+--------------+

It has no thread and never blocks: the clock, the link and the way to the files are passed in.
"""

from __future__ import annotations

import math
from typing import Callable

from hvdsafe.diagnosis import certain, deadlines, deadlock
from hvdsafe.diagnosis.roles import Job
from hvdsafe.diagnosis.rules import diagnose, on_request
from hvdsafe.jobdir.snapshots import Snapshots
from hvdsafe.link.interface import Link
from hvdsafe.model.causes import TRAITS, Cause
from hvdsafe.model.messages import Examine, Measure, Release
from hvdsafe.model.stages import Pacer, Stage, Steps, Wait
from hvdsafe.model.state import NEVER
from hvdsafe.model.verdict import Spared, Verdict
from hvdsafe.monitor.assignment import CurrentAssignment
from hvdsafe.monitor.lead import finishing
from hvdsafe.monitor.lead.abort import AbortProcedure
from hvdsafe.monitor.lead.adviser import Adviser
from hvdsafe.monitor.lead.announcer import Announcer
from hvdsafe.monitor.lead.inquiry import Inquiry
from hvdsafe.monitor.lead.output import Output
from hvdsafe.util import debug
from hvdsafe.util.text import name_ranks, pack_ranks

_CONNECTING = 5.0
_MEASURING = 0.5
_UNATTENDED = 5.0  # a monitor whose rank has failed waits this long for its leader to ask about it


class Leader:
    def __init__(
        self,
        link: Link,
        output: Output,
        assignment: CurrentAssignment,
        clock: Callable[[], float],
        predecessor: Leader | None = None,  # from before the monitors met, which may have announced a stall
    ) -> None:
        self._link, self._output, self._assignment = link, output, assignment
        self._pacer = Pacer(clock)
        self._inquiry = Inquiry(link, lambda: assignment().limits, self._pacer)
        self._announcer: Announcer = predecessor._announcer if predecessor else Announcer(assignment, output)
        self._adviser = Adviser(assignment, self._inquiry, output, self._announcer, self._pacer)
        self._began_at = clock()
        self._is_attended = False
        self._deadline = math.inf
        self._earlier_report: float | None = None
        self._reported: tuple[Cause, tuple[int, ...]] | None = None
        self._unconfirmed_since: float | None = None
        self._looked_at = NEVER  # for threads that could end a deadlock
        self._were_alone_at = NEVER  # when such a look last found none
        self._steps = self._run()
        self._wait = Wait(NEVER)

    @property
    def stage(self) -> Stage:
        return self._pacer.stage

    def advance(self) -> float:
        """Goes on as far as it can. Returns when to call it again at the latest; call it also after any news."""
        while self._pacer.now() >= self._wait.until or self._wait.is_done():
            self._wait = next(self._steps, Wait(math.inf))
        return self._wait.until

    def note_that_a_leader_knows(self) -> None:
        """Notes that some leader has asked about this monitor's rank since it failed, and will see to the end."""
        self._is_attended = True

    def job(self) -> Job:
        return self._inquiry.job()

    def announce_finish(self, seconds: float) -> None:
        self._announcer.finish(self._inquiry.job(), seconds)

    def stand_down(self) -> None:
        """Stops judging, because some leader has ordered the end."""
        self._pacer.enter(Stage.ENDED)
        self._steps.close()
        self._wait = Wait(math.inf)

    def _run(self) -> Steps[None]:
        alarms, is_unsettled = 0, True  # so that the first turn comes at once
        while self.stage is not Stage.ENDED:
            self._pacer.enter(Stage.WATCHING)
            yield self._until_next_turn(alarms, is_unsettled)
            alarms, self._deadline = self._link.alarms(), math.inf
            leads = self._link.leads(self._pacer.now())
            is_unsettled = False
            if leads or self._is_unattended():
                job = self._inquiry.job()
                self._adviser.show_metrics(job)
                is_unsettled = leads and any(state.dead or state.failed for state in job.states)
                yield from self._take_turn(job, leads)

    def _until_next_turn(self, alarms: int, is_unsettled: bool) -> Wait:
        # A turn costs time in proportion to the ranks, so a large job takes fewer, but never misses a deadline.
        now, requests = self._pacer.now(), self._output.pending_requests()

        def has_news() -> bool:
            return self._link.alarms() != alarms or self._output.pending_requests() != requests

        pause = self._link.size / 4000 + (0.02 if is_unsettled else min(4 * self._assignment().tick, 3.0))
        return Wait(min(now + pause, max(self._deadline, now + 0.01)), has_news)

    def _is_unattended(self) -> bool:
        own = self._link.own_state()
        trouble_at = max(own.trouble.failed_at, own.process.died_at)
        return not self._is_attended and NEVER < trouble_at < self._pacer.now() - _UNATTENDED

    def _take_turn(self, job: Job, leads: bool) -> Steps[None]:
        verdict = self._decide(job)
        is_certain = (
            isinstance(verdict, Verdict) and verdict.final and verdict.cause not in (Cause.INTERRUPTED, Cause.UNKNOWN)
        )
        if not leads and not is_certain:
            return
        if debug.is_on():
            debug.log(f"judged {len(job.present)} live ranks, quiet for {deadlines.quiet_for(job):.1f}s: {verdict}")
        if (yield from self._was_reported_by_another()):
            yield from self._follow_report()
        elif isinstance(verdict, Spared):
            self._reported = self._unconfirmed_since = None
            self._note_deadline(job, verdict)
            yield from self._advise(self._adviser.answer_requests())
            yield from self._advise(self._look_for_other_threads(job))
            is_proved = self._were_alone_at >= job.now
            if is_proved or self._adviser.is_told_to_end:
                self._deadline = job.now  # the next turn ends the job, so a warning would only mislead
            else:
                yield from self._advise(self._adviser.warn(job))
        elif self._reported == (verdict.cause, verdict.culprits) and not self._adviser.is_told_to_end:
            yield from self._advise(self._adviser.answer_requests())
        else:
            yield from self._confirm(verdict)

    def _decide(self, job: Job) -> Verdict | Spared:
        decision = diagnose(job)
        if isinstance(decision, Verdict) or not job.present:
            return decision
        if self._adviser.is_told_to_end:
            return on_request(job)
        has_no_other_threads = self._were_alone_at > job.now - deadlines.quiet_for(job)
        return (deadlock.by_collectives(job) if has_no_other_threads else None) or decision

    def _look_for_other_threads(self, job: Job) -> Steps[None]:
        """Completes the proof of a deadlock. Threads may end, so it looks again after each warn_after."""
        if job.now - self._looked_at >= job.limits.warn_after and deadlock.by_collectives(job):
            self._pacer.enter(Stage.ADVISING)
            self._looked_at = job.now
            if deadlock.has_no_way_out(job, (yield from self._inquiry.glance())):
                self._were_alone_at = job.now

    def _note_deadline(self, job: Job, spared: Spared) -> None:
        if not job.present:
            # Before the monitors have met, none can tell the kill of its own rank from that of the whole job.
            is_verdict_to_come = self._assignment().is_linked and certain.has_fresh_kill(job)
            if not is_verdict_to_come:
                self._inquiry.tell(Release())
            return
        until_warning = job.limits.warn_after - deadlines.quiet_for(job)
        self._deadline = min(spared.deadline, job.now + until_warning if until_warning > 0 else math.inf)
        if spared.to_examine:  # it takes seconds, in which a crash must still be seen, so nothing waits for it
            self._inquiry.tell(Examine(pack_ranks(spared.to_examine), spared.seconds_late))

    @staticmethod
    def _advise(steps: Steps[None]) -> Steps[None]:
        with debug.ignoring(Exception):  # advice that fails is no reason to stop judging
            yield from steps

    def _confirm(self, suspicion: Verdict) -> Steps[None]:
        # Heartbeats are a little old, so a suspicion becomes a verdict only on fresh states from everyone.
        self._pacer.enter(Stage.CONFIRMING)
        is_hurried = TRAITS[suspicion.cause].is_hurried
        if self._assignment().is_linked and not is_hurried:
            yield self._until_all_have_connected()
        all_answered = yield from self._inquiry.poll(is_hurried)
        others = yield from self._snapshots_of_others(suspicion)
        job = self._with_snapshots(self._inquiry.job(), others)
        verdict = self._decide(job)
        debug.log(f"on fresh states, with {'all' if all_answered else 'not all'} answers: {verdict}")
        if isinstance(verdict, Spared) or not (all_answered or verdict.final or self._has_asked_long_enough(job)):
            return
        if verdict.final and verdict.cause is Cause.STUCK:
            verdict, job = yield from self._second_look(verdict, job)
        self._reported = (verdict.cause, verdict.culprits)
        if verdict.cause is Cause.INTERRUPTED:
            if job.present and self._assignment().options.action == "abort":
                left = name_ranks(state.rank for state in job.present)
                yield from self._pacer.result_of(self._output.say(f"ending {left}: {verdict.why}."))
            self._end_without_report(verdict.status, is_abort=False)
            return
        abort = AbortProcedure(
            verdict, job, others.evidence, self._assignment(), self._inquiry, self._output, self._announcer, self._pacer
        )
        if not (yield from abort.run(is_requested=self._adviser.is_told_to_end)):
            self._reported = None

    def _has_asked_long_enough(self, job: Job) -> bool:
        # A monitor that sends its states and never answers delays a verdict only as long as a silent one would.
        if self._unconfirmed_since is None:
            self._unconfirmed_since = job.now
        return job.now - self._unconfirmed_since > job.limits.silence

    def _second_look(self, verdict: Verdict, job: Job) -> Steps[tuple[Verdict, Job]]:
        # A short deadline can pass before the late rank's monitor has measured whether that rank works.
        self._inquiry.tell(Measure())
        yield from self._pacer.pause(_MEASURING)
        yield from self._inquiry.poll()
        later = self._inquiry.job()
        better = diagnose(later)
        return (better, later) if isinstance(better, Verdict) and better.cause is Cause.LATE else (verdict, job)

    def _until_all_have_connected(self) -> Wait:
        # A rank can fail within milliseconds of init, while the other monitors are still making their connections.

        def all_were_heard() -> bool:
            return all(state.pid for state in self._link.states(self._pacer.now()))

        return Wait(self._began_at + _CONNECTING, all_were_heard)

    def _end_without_report(self, status: int | None, is_abort: bool, culprits: tuple[int, ...] = ()) -> None:
        options = self._assignment().options
        if options.action == "abort":
            self._pacer.enter(Stage.ENDED)
            self._inquiry.tell(self._inquiry.order_to_end(status or options.exit_code, is_abort, culprits))
        else:
            self._inquiry.tell(Release())

    # Until the monitors have met, each leads alone and knows the others only from the job's folder.

    def _snapshots_of_others(self, suspicion: Verdict) -> Steps[Snapshots]:
        is_own_trouble = suspicion.final and suspicion.culprits in ((), (self._link.rank,))
        if self._assignment().is_linked or is_own_trouble or self._link.size == 1:
            return Snapshots()
        yield from self._pacer.pause(min(self._link.rank / 10, 5.0))  # so that one rank reads the folder, not all
        if (yield from self._was_reported_by_another()):
            return Snapshots()
        return (yield from self._pacer.result_of(self._output.read_snapshots(self._pacer.now()))) or Snapshots()

    def _with_snapshots(self, job: Job, others: Snapshots) -> Job:
        return job if self._assignment().is_linked else others.complete(job, self._link.own_state())

    def _follow_report(self) -> Steps[None]:
        self._pacer.enter(Stage.WRAPPING_UP)
        order = yield from self._pacer.result_of(self._output.wrap_up_for_report())
        if order is not None:
            yield from self._inquiry.wrap_up(order)
            yield from finishing.await_work(order.culprits, self._inquiry, self._output, self._pacer)
        self._end_without_report(None, is_abort=True, culprits=order.culprits if order else ())

    def _was_reported_by_another(self) -> Steps[bool]:
        assignment = self._assignment()
        if assignment.is_linked or assignment.options.action == "warn":
            return False
        written = (yield from self._pacer.result_of(self._output.time_of_report())) or 0.0
        if self._earlier_report is None:  # that of an earlier launch whose folder had the same name
            self._earlier_report = written
        return written > self._earlier_report
