"""What takes time to be sure of: hard deadlines, and a job gone quiet."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hvdsafe.diagnosis.blame import blame, blame_mismatch
from hvdsafe.diagnosis.certain import blame_early_exit, died_violently, exit_status
from hvdsafe.diagnosis.roles import Job, Role
from hvdsafe.model.causes import Cause
from hvdsafe.model.signatures import Term
from hvdsafe.model.state import ENTERING_CALLS, FINISHING_KERNELS, NEVER, Doing, Phase, RankState
from hvdsafe.model.verdict import Verdict, ranks_of
from hvdsafe.util.text import duration, name_ranks, ranks_do, unpack_ranks

# After Ctrl-C or SIGTERM: how long ranks may show nothing, and how long if they can only wait for the dead.
_WIND_DOWN = 30.0
_WIND_DOWN_WAITING = 2.0
# Kept of a backend's own timeout. Examining the ranks takes a twentieth of it, and the report a few seconds.
_SHARE_FOR_THE_END = 0.1
TIME_FOR_THE_END = 10.0


def quiet_for(job: Job) -> float:
    """Returns how long no rank has shown progress or a sign of life. Zero while the whole job is suspended.

    One quiet rank proves nothing while another works: it may wait for that one in a way that hvdsafe cannot see,
    such as polling for a file or in a barrier that no hook sees.
    """
    running = [job.active_at(state) for state in job.present if not state.stopped]
    if not job.present or not (running or any(map(died_violently, job.states))):
        return 0.0
    # A rank that has ended, was stopped or has fallen silent may have been working until then.
    cut_off = [max(state.process.died_at, state.process.stopped_at) for state in job.states]
    return job.now - max(running + cut_off + [state.seen_at for state in job.having(Role.LOST)])


def has_outlived_its_link(job: Job, lost: RankState, synced_at: float) -> bool:
    """Returns whether collectives went on after its monitor fell silent."""
    # A collective that is only queued seems to finish without the lost rank, but not for long.
    margin = max(job.limits.silence, job.limits.timeout / 2 if lost.groups.is_queued else 0.0)
    return synced_at > lost.seen_at + margin or (lost.seen_at == NEVER and synced_at > NEVER)


def _is_excused(job: Job, lost: RankState) -> bool:
    """Returns whether it has said that it goes on without a monitor, or was last seen in a section whose limit has not
    run out.
    """
    return lost.process.is_unwatched or lost.limit.excused_until > job.now


def blame_quiet_job(job: Job, why: str) -> Verdict | None:
    """Returns None while a rank that is out of reach may still be working."""
    if is_starting(job):
        return blame_start(job, why)
    synced_at = max(state.pace.synced_at for state in job.states)
    lost, has_own_suspect = job.having(Role.LOST), bool(job.having(Role.ON_ITS_OWN))
    excused = {state.rank for state in lost if _is_excused(job, state)}
    cut_off = {state.rank for state in lost if has_outlived_its_link(job, state, synced_at)}
    if quiet_for(job) < job.limits.busy_timeout and (excused or (cut_off and not has_own_suspect)):
        return None
    return name_culprits(job, why, ignoring=excused | cut_off if has_own_suspect else set())


def is_starting(job: Job) -> bool:
    return any(state.phase <= Phase.INIT for state in job.present)


def _is_ending(job: Job) -> bool:
    return bool(job.having(Role.FINISHED)) and not job.having(Role.WAITING)


def quiet_limit(job: Job) -> tuple[float, str]:
    """Returns how long the job may be quiet, and the reason. It ends before its backend would abort the ranks."""
    own = _own_quiet_limit(job)
    doomed = [state for state in job.present if state.queue.gives_up_at > NEVER]
    if not doomed:
        return own
    first = min(doomed, key=lambda state: state.queue.gives_up_at)
    timeout = first.queue.gives_up_after
    ends_at = first.queue.gives_up_at - max(timeout * _SHARE_FOR_THE_END, TIME_FOR_THE_END)
    # A job that has worked until lately is left to the backend, since it may yet go on in time.
    seconds = max(ends_at - job.now + quiet_for(job), timeout / 2)
    reason = f"limit is {duration(seconds)}, ahead of the process group's own timeout of {duration(timeout)}"
    return min(own, (seconds, reason))


def time_until_backend_gives_up(job: Job) -> float:
    """Returns when the backend's own timeout fails a rank that waits, whatever the others do."""
    ends = [state.queue.gives_up_at for state in job.present if state.queue.gives_up_at > NEVER]
    waiting = [
        state for state in job.having(Role.WAITING) if state.work.doing is not Doing.VOTE and not state.queue.calls
    ]
    ends += [state.stalled_since + state.groups.wait_limit for state in waiting]
    return max(min(ends, default=math.inf) - job.now, 0.0)


def _own_quiet_limit(job: Job) -> tuple[float, str]:
    if _is_ending(job):
        # Without a hook, a rank that is still training cannot be told from one that hangs.
        if any(
            math.isinf(state.limit.allowance) and not state.finished and state.phase is Phase.RUNNING
            for state in job.present
        ):
            return math.inf, ""
        pause = max((state.limit.pause for state in job.states if not state.dead), default=0.0)
        if pause > job.limits.exit_timeout:
            return pause, Term.FRAMEWORK_PAUSE.text.format(seconds=duration(pause))
        return job.limits.exit_timeout, f"exit_timeout is {duration(job.limits.exit_timeout)}"
    if any(state.stopped for state in job.present) and not any(state.pace.starting for state in job.present):
        return job.limits.timeout, f"timeout is {duration(job.limits.timeout)}"
    awaited = job.having(Role.ON_ITS_OWN, Role.UNDECIDED) or job.present
    starting_again = [state for state in job.present if state.phase is Phase.INIT]
    awaited = [state for state in awaited if not state.finished] or starting_again or awaited
    limit = max((state.limit.allowance, state.limit.allowance_reason) for state in awaited)
    if limit[0] > job.limits.timeout and _all_wait_in_different_places(job):
        return job.limits.timeout, f"timeout is {duration(job.limits.timeout)}"
    return limit


def _all_wait_in_different_places(job: Job) -> bool:
    # Then none is still loading or compiling, which is what startup_timeout is for.
    waiting = [state for state in job.having(Role.WAITING) if state.phase is Phase.RUNNING and not state.work.among]
    return len(waiting) == len(job.states) and blame_mismatch(job, waiting) is not None


def name_culprits(job: Job, why: str, ignoring: set[int]) -> Verdict:
    if is_starting(job):
        return blame_start(job, why)
    candidates = [state for state in job.states if state.rank not in ignoring]
    verdict = blame(job, candidates, why)
    if verdict.cause in (Cause.UNREACHABLE, Cause.FROZEN):
        return verdict
    working = job.having(Role.ON_ITS_OWN, Role.UNDECIDED)
    if _is_ending(job):
        finished = name_ranks(ranks_of(job.having(Role.FINISHED)))
        if working or len(job.present) < len(job.states) or len(job.states) == 1:
            return Verdict(Cause.EXIT_TIMEOUT, ranks_of(working or job.present), f"{finished} finished, then {why}")
        return Verdict(Cause.EXIT_TIMEOUT, (), f"all ranks finished, then {why}", suspects=ranks_of(job.present))
    leaving = list(filter(_is_leaving, job.states))
    needing = [state for state in job.having(Role.WAITING) if not _is_leaving(state)]
    if leaving and needing and all(map(_is_leaving, working)):
        return blame_early_exit(leaving, needing)
    return verdict


def _is_leaving(state: RankState) -> bool:
    return state.finished or state.phase >= Phase.EXITING


def _is_before_init(state: RankState) -> bool:
    # That may be its first, or the next after a shutdown.
    return state.phase is Phase.LOADING or (state.phase is Phase.RUNNING and state.process.left_at > NEVER)


def blame_start(job: Job, why: str) -> Verdict:
    absent = job.having(Role.LOST) + list(filter(_is_before_init, job.present))
    absent = [state for state in job.present if state.stopped] or absent
    in_init = [state for state in job.present if state.phase is Phase.INIT]
    if len(absent) == len(job.states) - 1 > 1 and len(job.present) == 1:
        # One witness of many: more likely, the others write to report folders that this rank cannot see.
        why += "; no other rank left a trace in the report folder, which may not be shared"
        return Verdict(Cause.INIT_TIMEOUT, (), why, suspects=ranks_of(absent))
    if absent:
        return Verdict(
            Cause.INIT_TIMEOUT, ranks_of(absent), f"{name_ranks(ranks_of(absent))} never reached init; {why}"
        )
    if len(in_init) < len(job.states) or len(in_init) == 1:
        return Verdict(Cause.INIT_TIMEOUT, ranks_of(in_init), f"init did not return; {why}")
    return Verdict(Cause.INIT_TIMEOUT, (), f"all ranks reached init, and none returned; {why}", ranks_of(in_init))


def hard_deadline(job: Job) -> Verdict | None:
    overdue = [state for state in job.present if state.limit.overdue and not state.stopped]
    if not overdue:
        return None
    first = min(overdue, key=lambda state: (state.work.since, state.limit.overdue))
    why = first.limit.overdue
    hung = [state for state in overdue if state.limit.gpu_is_overdue]
    if hung:
        return Verdict(Cause.GPU_HANG, ranks_of(hung), min(state.limit.overdue for state in hung), final=True)
    candidates = [state for state in overdue if job.roles[state.rank] is Role.ON_ITS_OWN]
    if not candidates:
        members = unpack_ranks(first.work.among, len(job.states))
        candidates = [state for state in job.states if not members or state.rank in members]
    return blame_for_deadline(job, candidates, why, waited=job.now - min(state.work.since for state in overdue))


def blame_for_deadline(job: Job, candidates: Sequence[RankState], why: str, waited: float) -> Verdict:
    # A rank that misses a deadline may be stuck, or may only be late.
    verdict = blame(job, candidates, why)
    if verdict.cause is Cause.STUCK:
        blamed = set(verdict.culprits)
        culprits = [state for state in candidates if state.rank in blamed]
        recently = job.now - max(waited / 2, 1.0)
        idle = [state for state in culprits if _worked_at(state) < recently]
        if idle:
            verdict = verdict._replace(culprits=ranks_of(idle))
        else:
            verdict = verdict._replace(cause=Cause.LATE, why=f"{why}; {still_working(culprits)}")
    return verdict._replace(final=True)


def _worked_at(state: RankState) -> float:
    if state.queue.is_at_own_work:  # its program may run on ahead of a GPU that hangs
        return state.liveness.alive_at if state.liveness.reason == FINISHING_KERNELS else NEVER
    # A monitor may look only once within a short deadline, so the time of the look will not do.
    progress_at = state.pace.progress_at - state.pace.progress_lag
    has_only_entered = state.liveness.reason in ("", ENTERING_CALLS)
    return progress_at if has_only_entered else max(progress_at, state.liveness.alive_at)


def still_working(busy: Sequence[RankState]) -> str:
    told = f"{ranks_do(ranks_of(busy), 'is', 'are')} still"
    shown = next((state for state in busy if state.liveness.reason), None)
    if shown is None:
        return f"{told} finishing steps"
    return f"{told} working: {f'on rank {shown.rank}, ' if len(busy) > 1 else ''}{shown.liveness.reason}"


def wind_down(job: Job, interrupted: RankState) -> Verdict | None:
    """Ends what stays behind after a signal.

    After Ctrl-C or SIGTERM, ranks may save their work. What then stays behind is ended without blame.
    """
    working = job.having(Role.ON_ITS_OWN, Role.UNDECIDED)
    can_only_wait = not working and job.having(Role.WAITING)
    limit = _WIND_DOWN_WAITING if can_only_wait else min(_WIND_DOWN, job.limits.timeout, job.limits.exit_timeout)
    began = max(interrupted.trouble.failed_at, interrupted.process.left_at, interrupted.process.died_at)
    waited = job.now - began
    if job.present and min(quiet_for(job), waited) < limit and waited < job.limits.busy_timeout:
        return None
    status = exit_status(interrupted) or 130
    quiet = f"has shown no work for {duration(limit)}"
    how = quiet if waited < job.limits.busy_timeout else f"has not ended within {duration(waited)}"
    return Verdict(Cause.INTERRUPTED, (), f"the job was told to end, and {how}", final=True, status=status)
