"""The backend's own timeout fails a rank that only waited. This finds the ranks that it waited for."""

from __future__ import annotations

import signal

from hvdsafe.diagnosis import calls, certain, deadlines
from hvdsafe.diagnosis.blame import raised_in_its_last_collective
from hvdsafe.diagnosis.roles import Job, Role
from hvdsafe.model.causes import Cause
from hvdsafe.model.signatures import Signature
from hvdsafe.model.state import LONGEST_ABORT, NEVER, CallState, Failure, Phase, Process, RankState
from hvdsafe.model.verdict import Verdict, ranks_of
from hvdsafe.util.text import name_ranks


def was_aborted_for_waiting(state: RankState) -> bool:
    """Returns whether the backend's own watchdog has killed the rank."""
    # That of NCCL raises nothing, and its message may go to a log that we cannot read.
    process = state.process
    was_aborted = state.dead and process.status in (None, -signal.SIGABRT) and not process.oom_killed
    return was_aborted and state.groups.is_queued and _has_waited_long(state, process.died_at) and not state.failed


def _has_waited_long(state: RankState, at: float) -> bool:
    if at - state.trouble.timeout_logged_at < LONGEST_ABORT:
        return True
    # The backend's clock starts as the collective is queued, and the program may run on for a while after that.
    if state.queue.gives_up_at > NEVER:
        return at >= state.queue.gives_up_at - state.queue.gives_up_after / 2
    return at - state.active_at >= state.groups.wait_limit / 2


def _gave_up(job: Job, state: RankState) -> bool:
    """Returns whether its backend's timeout has passed, in a job in which some rank has failed."""
    if Signature.BACKEND_TIMEOUT.is_in(state.trouble.failure_text) or was_aborted_for_waiting(state):
        return True
    # The backend first aborts the collectives. The program then runs on with garbage, and may fail in any way.
    has_crashed = certain.died_violently(state) and not certain.was_interrupted(state) and not state.failed
    raised_at = state.trouble.failed_at if state.trouble.failure is Failure.EXCEPTION else NEVER
    if NEVER < state.queue.gives_up_at <= (state.process.died_at if has_crashed else raised_at):
        return True
    # A program may catch the error and go on, so that counts only if the job then fails and a rank is still missing.
    has_caught_it = raised_in_its_last_collective(state) and Signature.BACKEND_TIMEOUT.is_in(state.trouble.last_error)
    return has_caught_it and any(lag.is_behind for lag in job.lags.values())


def gave_up_waiting(job: Job) -> Verdict | None:
    failing = [state for state in job.states if state.failed or certain.died_violently(state)]
    quitters = [state for state in job.states if _gave_up(job, state)] if failing else []
    if not quitters:
        return None
    waiters = {state.rank for state in job.states if state.trouble.failure is Failure.PEER_ERROR}.union(
        ranks_of(quitters)
    )
    troubled = [state for state in failing if state.rank not in waiters]
    if not all(map(certain.was_interrupted, troubled)) or any(map(_was_told_to_end, quitters)):
        return None
    # The launcher answers the first death with SIGTERM for the rest.
    struck = {state.rank for state in job.states if state.dead and certain.was_interrupted(state)}
    why = f"the process group's own timeout passed on {name_ranks(ranks_of(quitters))}"
    are_starts_known = not any(state.queue.having(CallState.OPEN) for state in job.states)
    if are_starts_known and all(state.queue.unfinished for state in quitters):
        # It also passes on a rank whose own GPU hangs, so the job is judged as it was just before.
        job = _with_ranks_alive(job, struck | waiters)
        waited = min(state.groups.wait_limit for state in quitters)
        return deadlines.blame_for_deadline(job, job.states, why, waited)
    mismatch = calls.decide(job)
    if mismatch is not None and mismatch.cause is Cause.MISMATCH:
        return mismatch._replace(why=f"{why}; {mismatch.why}", final=True)
    job = _with_ranks_alive(job, struck)
    others = [state for state in job.states if state.rank not in waiters]
    verdict = _blame_missing(job, quitters, others, f"{why}, which only waited")
    return None if verdict is None else verdict._replace(final=True)


def _was_told_to_end(state: RankState) -> bool:
    return certain.was_interrupted(state) or state.trouble.failure is Failure.REQUESTED


def _with_ranks_alive(job: Job, ranks: set[int]) -> Job:
    states = [
        state._replace(process=Process(), seen_at=job.now) if state.rank in ranks else state for state in job.states
    ]
    return Job(job.now, states, job.limits)


def _blame_missing(job: Job, quitters: list[RankState], others: list[RankState], why: str) -> Verdict | None:
    behind = [state for state in others if state.rank in job.lags and job.lags[state.rank].is_behind]
    gone = [state for state in behind if state.process.left_at > NEVER]
    if gone:
        return certain.blame_early_exit(gone, quitters)
    missing = [state for state in others if state.stopped or job.roles[state.rank] not in (Role.WAITING, Role.FINISHED)]
    if any(state.phase is Phase.LOADING or not state.pid for state in missing) and quitters[0].pace.starting:
        return deadlines.blame_start(job, why)
    is_plain = behind or any(state.stopped or job.is_lost(state) for state in missing)
    may_be_the_culprit = any(was_aborted_for_waiting(state) or state.queue.unfinished for state in quitters)
    if may_be_the_culprit and not is_plain:
        why = f"the process group's own timeout passed on {name_ranks(ranks_of(quitters))}, and no rank is behind"
        return Verdict(Cause.UNKNOWN, (), why, suspects=ranks_of(job.states))
    if not missing:
        return None
    waited = job.now - min(state.stalled_since for state in quitters)
    return deadlines.blame_for_deadline(job, missing, why, waited)
