"""Gives each kind of waiting its limit, and ends or spares a job without progress by that."""

from __future__ import annotations

import math
from typing import NamedTuple

from hvdsafe.diagnosis.blame import blame
from hvdsafe.diagnosis.deadlines import (
    blame_quiet_job,
    is_starting,
    name_culprits,
    quiet_for,
    quiet_limit,
    still_working,
    time_until_backend_gives_up,
)
from hvdsafe.diagnosis.roles import Job, Role, describe
from hvdsafe.model.causes import Cause
from hvdsafe.model.state import NEVER, Doing, Phase, RankState, Waiting
from hvdsafe.model.verdict import Spared, Verdict, ranks_of
from hvdsafe.util.text import duration, name_ranks

_STANDSTILL = 5.0  # seconds; a monitor looks every 1.5 s at most, so a shorter one may be no pause at all


class Ends(NamedTuple):
    """Which limit ends a job whose ranks wait in some way."""

    at_timeout: bool  # if all ranks do; `quiet_limit` says when startup_timeout or exit_timeout takes its place
    at_busy_timeout: bool  # if any rank does


ENDED_BY = {
    Waiting.DECLARED: Ends(at_timeout=False, at_busy_timeout=False),  # `deadlines.hard_deadline` keeps its own
    Waiting.ADVANCING: Ends(at_timeout=False, at_busy_timeout=False),  # but a rank that waits for it is blocked
    Waiting.OPAQUE: Ends(at_timeout=False, at_busy_timeout=True),
    Waiting.POLLING: Ends(at_timeout=False, at_busy_timeout=True),
    Waiting.BLOCKED: Ends(at_timeout=True, at_busy_timeout=True),
}


def decide(job: Job) -> Verdict | Spared:
    if not job.present:
        return Spared("no living rank is within reach")
    quiet, (limit, limit_in_words) = quiet_for(job), quiet_limit(job)
    busy = _busy_for(job)
    overdue = [seconds for seconds in (quiet - limit, busy - job.limits.busy_timeout) if seconds >= 0]
    if not overdue:
        return _spare(job, limit)._replace(deadline=job.now + limit - quiet)
    # No deadline holds against native code that uses the CPU until it has been seen to wait.
    late = min(overdue)
    unexamined = [state for state in job.present if job.spins(state) and state.liveness.examined_at <= job.now - late]
    if unexamined:
        return _spare(job, limit)._replace(to_examine=ranks_of(unexamined), seconds_late=late)
    if quiet >= limit and all(ENDED_BY[job.waiting(state)[0]].at_timeout for state in job.present if not state.stopped):
        verdict = blame_quiet_job(job, f"no progress and no sign of life for {duration(quiet)} ({limit_in_words})")
        if verdict is not None:
            return verdict
    return (_blame_busy_job(job) if busy >= job.limits.busy_timeout else None) or _spare(job, limit)


def stalled_for(job: Job) -> float:
    """Returns how long no rank has made progress, or been in a section with a limit of its own."""
    return job.now - max((state.stalled_since for state in job.present), default=job.now)


def longest_stall(job: Job) -> float:
    """Returns the longest time for which some rank has made no progress. Zero while all keep their pace."""
    running = [state for state in job.present if not state.stopped]
    seconds = job.now - min((max(state.pace.progress_at, state.pace.phase_at) for state in running), default=job.now)
    step_time = max((state.pace.step_time for state in running), default=0.0)
    return seconds if seconds >= min(max(_STANDSTILL, 3 * step_time), job.limits.warn_after) else 0.0


def blame_now(job: Job, stalled: float, why: str, ignoring: set[int]) -> Verdict:
    """Returns the verdict on a job that has stalled for that long, as if its deadline had passed."""
    recent = stalled / 2
    stepping = [state for state in job.having(Role.ON_ITS_OWN) if state.pace.progress_at > job.now - recent]
    working = [state for state in at_work(job, recent) or stepping if not state.stopped]
    if working and not is_starting(job):
        return Verdict(Cause.LATE, ranks_of(working), f"{why}; {still_working(working)}")
    return name_culprits(job, why, ignoring)


def time_left(job: Job) -> tuple[float, str]:
    """Returns when a stalled job ends if all goes on as now, and by which limit. That may be never."""
    declared = [state.limit.excused_until - job.now for state in job.present if state.limit.excused_until > job.now]
    if declared:  # no other limit of ours runs meanwhile
        return min((min(declared), "the timeout of a section"), _end_by_the_backend(job))
    ends = [_latest_end(job)]
    quiet, (limit, limit_in_words) = quiet_for(job), quiet_limit(job)
    # Native code that uses the CPU may be a wait, which only the examination at the deadline tells.
    is_blocked = all(ENDED_BY[job.waiting(state)[0]].at_timeout or job.spins(state) for state in job.present)
    if is_blocked and quiet >= min(_STANDSTILL, job.limits.warn_after):
        ends.append((max(limit - quiet, 0.0), limit_in_words))
    return min(ends)


def _end_by_the_backend(job: Job) -> tuple[float, str]:
    return time_until_backend_gives_up(job), "the process group's own timeout"


def _latest_end(job: Job) -> tuple[float, str]:
    is_limited = any(ENDED_BY[job.waiting(state)[0]].at_busy_timeout for state in _limited(job))
    left = max(job.limits.busy_timeout - _busy_for(job), 0.0) if is_limited else math.inf
    reason = f"busy_timeout is {duration(job.limits.busy_timeout)}"
    return min((left, reason), _end_by_the_backend(job))


def _limited(job: Job) -> list[RankState]:
    """Returns the ranks whose progress can be seen. It cannot without hooks, after shutdown, or without any init."""
    if all(state.phase is Phase.LOADING and state.limit.is_init_optional for state in job.present):
        return []
    return [
        state
        for state in job.present
        if not state.stopped
        and (state.work.collective or state.phase is not Phase.RUNNING or not math.isinf(state.limit.allowance))
    ]


def _busy_for(job: Job, *kinds: Waiting) -> float:
    """Returns the longest time that counts against busy_timeout. That before the end of a timed section does not."""
    waits = [job.waiting(state) for state in _limited(job)]
    starts = [since for kind, since in waits if ENDED_BY[kind].at_busy_timeout and kind in (kinds or ENDED_BY)]
    excused_at = max((state.limit.excused_at for state in job.present if not state.stopped), default=NEVER)
    return job.now - max(min(starts, default=job.now), excused_at)


def _idle_for(job: Job, state: RankState) -> float:
    # Native code shows its life only when it is examined, and the ranks' examinations end seconds apart.
    is_examined = job.spins(state) and state.liveness.examined_at > state.stalled_since
    seen_at = state.liveness.examined_at if is_examined else job.now
    return seen_at - job.active_at(state)


def _blame_busy_job(job: Job) -> Verdict | None:
    limit = job.limits.busy_timeout
    recent = min(job.limits.timeout, limit / 2)
    busy = [state for state in job.present if _idle_for(job, state) < recent and not state.stopped]
    if not busy:
        return None  # the limits on a quiet job decide
    waited = _busy_for(job, Waiting.BLOCKED)
    idle = [state for state in job.present if job.now - job.active_at(state) >= limit]
    in_step = {state.rank for state in busy if state.pace.synced_at > job.now - recent}
    if waited >= limit and len(in_step) == len(busy) and all(job.roles[s.rank] is Role.ON_ITS_OWN for s in idle):
        why = f"no progress in {describe(idle[0])} for {duration(waited)}, while the others go on"
        return blame(job, idle, why)._replace(final=True)
    culprits = _likeliest(job, [state for state in busy if state.rank not in in_step] or busy)
    why = f"others have waited {duration(waited)}" if waited >= limit else f"no progress for {duration(_busy_for(job))}"
    cause = Cause.INPUT_STALL if all(state.work.doing is Doing.INPUT for state in culprits) else Cause.LATE
    why += f" (busy_timeout is {duration(limit)}); {still_working(culprits)}"
    return Verdict(cause, ranks_of(culprits), why, final=True)


def _likeliest(job: Job, busy: list[RankState]) -> list[RankState]:
    busy = [state for state in busy if job.roles[state.rank] is not Role.WAITING] or busy
    working = [state for state in busy if state.liveness.waiting is not Waiting.POLLING]
    return [
        state for state in working if not state.liveness.reason or state.liveness.waiting is not Waiting.BLOCKED
    ] or busy


def at_work(job: Job, within: float) -> list[RankState]:
    """Returns the ranks that have kept the job alive in the last seconds, without making progress."""
    alive = [state for state in job.present if state.liveness.reason and job.active_at(state) > job.now - within]
    return _likeliest(job, alive)


def _spare(job: Job, limit: float) -> Spared:
    stalled = stalled_for(job)
    if stalled < limit:
        return Spared("no limit has passed")
    # A native computation shows its life only at each examination.
    recent = limit if any(map(job.spins, job.present)) else limit / 2
    working = [state for state in at_work(job, recent) if state.liveness.alive_at > job.now - stalled + limit / 2]
    if not working:
        return Spared("a rank has worked within the limit, or may be working where it cannot be seen")
    whose = f"on rank {working[0].rank}, " if len(working) > 1 else ""
    reason = (
        f"no progress for {duration(stalled)}, but the job is spared for the work of {name_ranks(ranks_of(working))}: "
        f"{whose}{working[0].liveness.reason}. {_end_in_words(job, limit)}"
    )
    return Spared(reason, working=ranks_of(working))


def _end_in_words(job: Job, limit: float) -> str:
    left, reason = _latest_end(job)
    if left < limit:
        return f"Unless it makes progress, the job ends in {duration(left)} ({reason})."
    latest = f", and in {duration(left)} at the latest ({reason})" if left < math.inf else ""
    return f"The job ends {duration(limit)} after that work stops{latest}."
