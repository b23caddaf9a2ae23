"""A job that makes no progress but shows work: why it is spared, and for how long."""

from __future__ import annotations

import math
from typing import NamedTuple

from hvdsafe.diagnosis.blame import blame
from hvdsafe.diagnosis.deadlines import quiet_for, quiet_limit, still_working
from hvdsafe.diagnosis.roles import Job, Role, describe
from hvdsafe.model.causes import Cause
from hvdsafe.model.state import NEVER, Doing, Life, Phase, RankState
from hvdsafe.model.verdict import Verdict, ranks_of
from hvdsafe.util.text import duration, name_ranks

# With these a rank may only be waiting for another, in a way that hvdsafe cannot see.
_WEAK_SIGNS = (Life.PRINTING, Life.TALKING, Life.UNSEEN)
_NO_WORK = (Life.NONE, Life.NEW_PHASE, Life.RESUMING)


class DueExamination(NamedTuple):
    ranks: tuple[int, ...]
    seconds_late: float  # since the deadline that calls for it


def due_examination(job: Job) -> DueExamination | None:
    """No deadline holds against native code that uses the CPU until it has been seen to wait."""
    spinning = list(filter(job.spins, job.present))
    if not spinning:
        return None
    lateness = (quiet_for(job) - quiet_limit(job)[0], _busy_for(job) - job.limits.busy_timeout)
    late = min((seconds for seconds in lateness if seconds >= 0), default=math.inf)
    due = [state for state in spinning if state.vitality.examined_at <= job.now - late]
    return DueExamination(ranks_of(due), late) if due and late < math.inf else None


def stalled_for(job: Job) -> float:
    """How long no rank has made progress, or been in a section with a limit of its own."""
    return job.now - max((state.stalled_since for state in job.present), default=job.now)


def _limited(job: Job) -> list[RankState]:
    """Without hooks, after shutdown, or in a program that needs no init, progress cannot be seen."""
    if all(state.phase is Phase.LOADING and state.limit.is_init_optional for state in job.present):
        return []
    return [
        state
        for state in job.present
        if not state.stopped
        and (state.work.collective or state.phase is not Phase.RUNNING or not math.isinf(state.limit.allowance))
    ]


def _excused_at(job: Job) -> float:
    return max((state.limit.excused_at for state in job.present if not state.stopped), default=NEVER)


def _longest_wait(job: Job) -> float:
    """How long some rank has done nothing, not counting the time up to the end of a section with its own limit."""
    return job.now - max(min(map(job.active_at, _limited(job)), default=job.now), _excused_at(job))


def _longest_opaque(job: Job) -> float:
    """How long some rank has shown life without getting anywhere."""
    excused_at, longest = _excused_at(job), 0.0
    for state in _limited(job):
        until = job.now if job.spins(state) else job.active_at(state)
        longest = max(longest, until - max(state.stalled_since, state.pace.advanced_at, excused_at))
    return longest


def _busy_for(job: Job) -> float:
    return max(_longest_wait(job), _longest_opaque(job))


def _idle_for(job: Job, state: RankState) -> float:
    """Native code shows its life only when it is examined, and the ranks' examinations end seconds apart."""
    is_examined = job.spins(state) and state.vitality.examined_at > state.stalled_since
    seen_at = state.vitality.examined_at if is_examined else job.now
    return seen_at - job.active_at(state)


def busy_too_long(job: Job) -> Verdict | None:
    limit = job.limits.busy_timeout
    if _busy_for(job) < limit:
        return None
    recent = min(job.limits.timeout, limit / 2)
    busy = [state for state in job.present if _idle_for(job, state) < recent and not state.stopped]
    if not busy:
        return None  # the limits on a quiet job decide
    waited = _longest_wait(job)
    idle = [state for state in job.present if job.now - job.active_at(state) >= limit]
    in_step = {state.rank for state in busy if state.pace.synced_at > job.now - recent}
    if waited >= limit and len(in_step) == len(busy) and all(job.roles[s.rank] is Role.ON_ITS_OWN for s in idle):
        why = f"no progress in {describe(idle[0])} for {duration(waited)}, while the others go on"
        return blame(job, idle, why)._replace(final=True)
    culprits = _likeliest(job, [state for state in busy if state.rank not in in_step] or busy)
    if waited >= limit:
        why = f"others have waited {duration(waited)}"
    else:
        why = f"no progress for {duration(_longest_opaque(job))}"
    cause = Cause.INPUT_STALL if all(state.work.doing is Doing.INPUT for state in culprits) else Cause.LATE
    why += f" (busy_timeout is {duration(limit)}); {still_working(culprits)}"
    return Verdict(cause, ranks_of(culprits), why, final=True)


def _likeliest(job: Job, busy: list[RankState]) -> list[RankState]:
    busy = [state for state in busy if job.roles[state.rank] is not Role.WAITING] or busy
    return [state for state in busy if not sign_of_life(state) or state.pace.life not in _WEAK_SIGNS] or busy


def sign_of_life(state: RankState) -> str:
    """The last since its last progress, in words. Empty if there was none."""
    if state.pace.alive_at <= state.stalled_since or state.pace.life in _NO_WORK:
        return ""
    return state.pace.evidence or f"it is {state.pace.life.value}"


def at_work(job: Job, within: float) -> list[RankState]:
    """The ranks that have kept the job alive in the last seconds, without making progress."""
    alive = [state for state in job.present if sign_of_life(state) and job.active_at(state) > job.now - within]
    return _likeliest(job, alive)


def sparing(job: Job) -> str:
    """Why a job that has made no progress for its limit goes on, and until when. Empty for any other job."""
    stalled, (limit, _) = stalled_for(job), quiet_limit(job)
    if stalled < limit:
        return ""
    # A native computation shows its life only at each examination.
    recent = limit if any(map(job.spins, job.present)) else limit / 2
    working = [state for state in at_work(job, recent) if state.pace.alive_at > job.now - stalled + limit / 2]
    if not working:
        return ""
    whose = f"on rank {working[0].rank}, " if len(working) > 1 else ""
    return (
        f"no progress for {duration(stalled)}, but the job is spared for the work of {name_ranks(ranks_of(working))}: "
        f"{whose}{sign_of_life(working[0])}. The job ends {duration(limit)} after that work stops"
        f"{_latest_end(job, limit)}."
    )


def _latest_end(job: Job, limit: float) -> str:
    all_advance = all(state.pace.advanced_at > job.now - limit / 2 for state in _limited(job))
    if all_advance or math.isinf(job.limits.busy_timeout):
        return ""
    left = job.limits.busy_timeout - _busy_for(job)
    return f", and in {duration(left)} at the latest (busy_timeout is {duration(job.limits.busy_timeout)})"
