"""From a confirmed verdict to the end of the job: evidence, a last check, the report, last work, and the order to end.

Only the last check can spare the job. An error in any other step costs that step, and the job ends all the same.
"""

from __future__ import annotations

import time
from collections.abc import Mapping

from hvdsafe.diagnosis import gpus
from hvdsafe.diagnosis.refine import refine
from hvdsafe.diagnosis.roles import Job, Role
from hvdsafe.link import topology
from hvdsafe.model.causes import TRAITS, Cause, Refinement
from hvdsafe.model.evidence import Evidence
from hvdsafe.model.messages import End, Release, WrapUp
from hvdsafe.model.stages import FILE_LIMIT, Pacer, Stage, Steps, Wait
from hvdsafe.model.state import NEVER, RankState
from hvdsafe.model.verdict import Verdict
from hvdsafe.monitor.assignment import Assignment
from hvdsafe.monitor.lead import finishing
from hvdsafe.monitor.lead.announcer import Announcer
from hvdsafe.monitor.lead.inquiry import Inquiry
from hvdsafe.monitor.lead.output import Output
from hvdsafe.report import build, headline, render
from hvdsafe.rescuing import coordinator, rescuers
from hvdsafe.util import debug

_SHORTEST_COPY = 1.0
_FOR_THE_REPORT = 1.0
_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%z"


class AbortProcedure:
    def __init__(
        self,
        verdict: Verdict,
        job: Job,
        evidence: Mapping[int, Evidence],
        assignment: Assignment,
        inquiry: Inquiry,
        output: Output,
        announcer: Announcer,
        pacer: Pacer,
    ) -> None:
        self._confirmed = self._refined = verdict
        self._job, self._evidence, self._assignment = job, dict(evidence), assignment
        self._inquiry, self._output, self._announcer, self._pacer = inquiry, output, announcer, pacer
        self._ends = assignment.options.action == "abort" or TRAITS[verdict.cause].ends_under_warn
        self._status = verdict.status or assignment.options.exit_code
        self._path: str | None = None
        self._is_ours = True  # no other leader, cut off from this one, has claimed the report
        self._headline = ""
        self._wrap_up_of_other: WrapUp | None = None  # from the report of that leader
        self._rescued: dict[str, object] = {}
        self._errors: list[Exception] = []
        self._until_announced = Wait(NEVER)

    def run(self, is_requested: bool) -> Steps[bool]:
        """Returns False if the job moved at the last moment. One whose user has asked for its end is never spared."""
        self._ends |= is_requested
        yield from self._attempt(Stage.COLLECTING, self._collect())
        if not (self._confirmed.final or is_requested):
            self._pacer.enter(Stage.RECHECKING)
            yield from self._inquiry.poll()
            if _last_move(self._inquiry.job()) > max(self._job.now, _last_move(self._job)):
                debug.log("the job has moved at the last moment, and is left alone")
                return False
        rescues = self._ends and rescuers.is_wanted(self._job)
        takes_dumps = self._ends and bool(self._assignment.options.gpu_dump)
        # A dump stops the GPU for good, so it follows a rescue. With a rank dead, the report cannot wait for it.
        dumps_last = takes_dumps and (rescues or any(state.dead for state in self._inquiry.job().states))
        if takes_dumps and not dumps_last:
            yield from self._attempt(Stage.REPORTING, self._name_kernels())
        yield from self._attempt(Stage.REPORTING, self._report())
        if rescues and self._is_ours:
            yield from self._attempt(Stage.WRAPPING_UP, self._rescue())
        if self._ends:
            yield from self._attempt(Stage.WRAPPING_UP, self._wrap_up())
        if self._ends and (self._confirmed.final or is_requested):
            work = finishing.await_work(self._refined.culprits, self._inquiry, self._output, self._pacer)
            yield from self._attempt(Stage.WRAPPING_UP, work)
        if dumps_last:
            yield from self._attempt(Stage.WRAPPING_UP, self._add_kernels_to_report())
        if self._errors:
            verdict = self._confirmed
            message = f"internal error in the report ({self._errors[0]!r}); the verdict was {verdict.cause.value}"
            yield from self._pacer.result_of(self._output.say(f"{message}: {verdict.why}"))
        if self._ends:
            yield self._until_announced  # a scheduler kills all that is left once the ranks have ended
            self._pacer.enter(Stage.ENDED)
        self._inquiry.tell(self._order_to_end() if self._ends else Release())
        return True

    def _order_to_end(self) -> End:
        return self._inquiry.order_to_end(self._status, True, (self._wrap_up_of_other or self._refined).culprits)

    def _attempt(self, stage: Stage, steps: Steps[None]) -> Steps[None]:
        self._pacer.enter(stage)
        try:
            yield from steps
        except Exception as error:  # noqa: BLE001 - a dead job must end even without its report
            debug.ignored(error)
            self._errors.append(error)

    def _refine(self) -> Verdict:
        try:
            self._refined = refine(self._confirmed, self._job, self._evidence)
        except Exception as error:  # noqa: BLE001 - the plain verdict still makes a report
            debug.ignored(error)
            self._errors.append(error)
        return self._refined

    def _collect(self) -> Steps[None]:
        verdict, traits = self._confirmed, TRAITS[self._confirmed.cause]
        if verdict.final and traits.refinement is Refinement.GPUS:
            traits = traits._replace(probes_gpus=False)  # it is certain, and may have come before any deadline
        self._evidence.update((yield from self._inquiry.collect_from_all(traits)))
        refined = self._refine()
        suspects = list(dict.fromkeys([*refined.culprits, *refined.suspects, *verdict.culprits, *verdict.suspects]))
        self._evidence = yield from self._inquiry.collect_in_depth(self._evidence, suspects, traits)

    def _name_kernels(self) -> Steps[None]:
        verdict, seconds = self._refine(), self._assignment.options.gpu_dump
        ranks = gpus.worth_a_dump(verdict, self._job, self._evidence)
        if not ranks:
            return
        deadline, has_faulted = self._pacer.now() + seconds, verdict.cause is Cause.GPU_ERROR
        self._evidence = yield from self._inquiry.collect_kernels(self._evidence, ranks, has_faulted, seconds)
        verdict, left = self._refine(), max(deadline - self._pacer.now(), _SHORTEST_COPY)
        self._evidence = yield from self._inquiry.keep_dumps(self._evidence, verdict.named, left)

    def _report(self) -> Steps[None]:
        verdict = self._refine()
        debug.log(f"reporting {verdict}")
        named = verdict.named
        if self._ends:  # both run code in the rank, which a job that goes on must be spared
            self._evidence = yield from self._inquiry.collect_step_counts(self._evidence, named)
            self._evidence = yield from self._inquiry.collect_main_threads(self._evidence, named)
        is_about_collectives = TRAITS[verdict.cause].probes_gpus or any(s.queue.calls for s in self._job.states)
        if self._ends and is_about_collectives and any(state.groups.longest_wait_limit for state in self._job.states):
            self._evidence = yield from self._inquiry.keep_backend_records(
                self._evidence, TRAITS[self._confirmed.cause]
            )
        report = self._build(verdict)
        self._is_ours = not self._ends or (yield from self._claim())
        if not self._is_ours:
            yield from self._await_other_leader()
            self._wrap_up_of_other = yield from self._pacer.result_of(self._output.wrap_up_for_report())
            return
        limit = FILE_LIMIT + len(self._job.states) / 2000
        self._path = yield from self._pacer.result_of(self._output.save(report), limit)
        self._headline = render.in_short(report, self._path)
        printing = self._output.print(report, self._path, coordinator.time_limit(self._job))
        sending = self._announcer.verdict(report, self._path, self._job)
        if sending is not None:
            self._until_announced = Wait(self._pacer.now() + self._assignment.receivers.longest_delivery, sending.done)
        yield from self._pacer.result_of(printing)
        if printing.done() and not isinstance(printing.exception(), OSError):
            printing.result()  # raises an error of ours

    def _await_other_leader(self) -> Steps[None]:
        """Waits while the monitor that has claimed the report may be writing it, or having a rank save its work."""
        until = self._pacer.now() + _FOR_THE_REPORT + max(state.limit.rescue_seconds for state in self._job.states)
        yield from self._pacer.pause(_FOR_THE_REPORT)  # the launcher ends everything at the first exit
        while self._pacer.now() < until:
            yield from self._inquiry.poll()
            job = self._inquiry.job()
            may_be_saving = job.having(Role.LOST) or any(state.process.is_saving for state in job.present)
            if not may_be_saving or (yield from self._pacer.result_of(self._output.report_has_rescue())):
                return
            yield from self._pacer.pause(_FOR_THE_REPORT)

    def _build(self, verdict: Verdict) -> build.Report:
        about = {
            **self._assignment.about,
            "action": "abort" if self._ends else "warn",
            "exit_code": self._status if self._ends else None,
            "time": time.strftime(_TIME_FORMAT),
            "last_progress": self._last_progress(verdict),
            **self._rescued,
        }
        return build.build(verdict, self._job, self._evidence, about)

    def _last_progress(self, verdict: Verdict) -> str | None:
        """Returns that of the ranks which the report names."""
        named = set(verdict.named)
        at = max(_progress_at(state) for state in self._job.states if state.rank in named or not named)
        return time.strftime(_TIME_FORMAT, time.localtime(time.time() - self._pacer.now() + at)) if at > NEVER else None

    def _rescue(self) -> Steps[None]:
        self._rescued = {"rescue": (yield from coordinator.run(self._refined, self._path, self._inquiry))}
        report = self._build(self._refined)
        if self._path is not None:
            yield from self._pacer.result_of(self._output.rewrite(report, self._path))
        yield from self._pacer.result_of(self._output.print_rescue(report, self._path))

    def _add_kernels_to_report(self) -> Steps[None]:
        before = self._evidence
        yield from self._name_kernels()
        if self._path is None or self._evidence == before:
            return
        report = self._build(self._refined)
        yield from self._pacer.result_of(self._output.rewrite(report, self._path))
        if any(found.kernels for found in self._evidence.values()):
            yield from self._pacer.result_of(self._output.say(f"the GPU's dump shows where: {report['where']}"))

    def _claim(self) -> Steps[bool]:
        # After a partition each side has a leader. The larger side knows more, so it gets to report.
        rank, size = self._assignment.rank, self._assignment.size
        lost = len(self._job.having(Role.LOST))
        is_larger_side = 2 * lost < size or (2 * lost == size and rank == 0)
        if self._assignment.is_linked and not is_larger_side and not any(state.dead for state in self._job.states):
            yield from self._pacer.pause(1.5 if topology.is_hub(rank, size) else 2.0)
        is_ours = yield from self._pacer.result_of(self._output.claim())
        return is_ours is not False

    def _wrap_up(self) -> Steps[None]:
        verdict, seconds = self._refined, self._assignment.options.callback_timeout
        order = WrapUp(
            verdict.cause.value, verdict.culprits, headline.summary(verdict), self._path, seconds, self._headline
        )
        yield from self._inquiry.wrap_up(self._wrap_up_of_other or order)


def _progress_at(state: RankState) -> float:
    at = state.pace.progress_at - state.pace.progress_lag
    return min(at, state.process.stopped_at) if state.stopped else at  # its times move on while it is stopped


def _last_move(job: Job) -> float:
    # Signs of life do not count here: taking the stacks may have caused them.
    running = [state for state in job.states if not state.stopped]
    return max((max(state.pace.progress_at, state.process.died_at) for state in running), default=job.now)
