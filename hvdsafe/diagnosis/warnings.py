"""Things worth a line in the log that end nothing."""

from __future__ import annotations

import enum
from collections import defaultdict

from hvdsafe.diagnosis import deadlines
from hvdsafe.diagnosis.roles import Job, Role, may_wait_for_gpu
from hvdsafe.model.causes import Cause
from hvdsafe.model.verdict import Verdict, ranks_of
from hvdsafe.util.text import duration, name_ranks, ranks_do


class Notice(enum.Enum):
    """Each is given once for the whole job."""

    NO_LINK = enum.auto()
    STARVED_GPU = enum.auto()
    SHARED_GPU = enum.auto()
    FAILED_SENSOR = enum.auto()
    BACKEND_TIMEOUT = enum.auto()


def awaited(job: Job) -> tuple[int, ...]:
    """Returns the ranks that keep others waiting right now."""
    if not job.having(Role.WAITING, Role.FINISHED):
        return ()
    stopped = [state for state in job.present if state.stopped]
    return ranks_of(job.having(Role.LOST) or stopped or job.having(Role.ON_ITS_OWN) or job.having(Role.UNDECIDED))


def suspicion(job: Job) -> Verdict:
    """Returns whom a deadline would blame now, going by the states alone."""
    return deadlines.name_culprits(job, "", ignoring=set())


def names_a_suspect(job: Job, verdict: Verdict) -> bool:
    """Returns whether it singles ranks out. Inside a compiled step, that takes the backend's stall warning."""
    return 0 < len(verdict.culprits) < max(len(job.states), 2) or verdict.cause is Cause.MISMATCH


def link_warnings(job: Job) -> dict[Notice, str]:
    synced_at = max(state.pace.synced_at for state in job.states)
    # A rank that has lost its monitor has said so itself.
    lost = [state for state in job.having(Role.LOST) if not state.process.is_unwatched]
    unheard = [state for state in lost if deadlines.has_outlived_its_link(job, state, synced_at)]
    if not unheard:
        return {}
    return {
        Notice.NO_LINK: f"warning: no word from the monitors of {name_ranks(ranks_of(unheard))}, although training "
        "goes on. Carrying on under local protection; if a firewall is in the way, set interface and ports."
    }


def sensor_warnings(job: Job) -> dict[Notice, str]:
    blind = [state for state in job.states if state.liveness.failed_sensor]
    if not blind:
        return {}
    return {
        Notice.FAILED_SENSOR: f"warning: hvdsafe cannot see all that rank {blind[0].rank} does "
        f"({blind[0].liveness.failed_sensor}). Where that hides work, a hang ends only at busy_timeout."
    }


def backend_timeout_warnings(job: Job) -> dict[Notice, str]:
    # Nearly every job's is shorter than busy_timeout, so that is said only once a rank is about to run into it.
    limit = min(state.groups.wait_limit for state in job.states)
    waited = max(
        (job.now - max(state.work.since, state.stalled_since) for state in job.having(Role.WAITING)), default=0.0
    )
    if limit < job.limits.timeout < float("inf"):
        reason = f"hvdsafe's timeout is {duration(job.limits.timeout)}"
    elif waited >= limit / 2 and _is_at_work(job, within=limit / 4):
        reason = f"others have waited {duration(waited)} for {name_ranks(awaited(job))}, which hvdsafe would spare"
    else:
        return {}
    return {
        Notice.BACKEND_TIMEOUT: f"warning: the process group's own timeout of {duration(limit)} ends a job even while "
        f"the rank that it waits for is working, and {reason}. Raise it with init_process_group(timeout=...)."
    }


def _is_at_work(job: Job, within: float) -> bool:
    states = [job.states[rank] for rank in awaited(job)]
    may_compute = any(job.spins(state) and not may_wait_for_gpu(state) for state in states)
    return may_compute or any(state.active_at > job.now - within for state in states)


def gpu_warnings(job: Job) -> dict[Notice, str]:
    found = {}
    starved = [state for state in job.states if state.device.gpu_advice]
    if starved:
        found[Notice.STARVED_GPU] = (
            f"warning: the GPU of {name_ranks(ranks_of(starved))} is starved: {starved[0].device.gpu_advice}"
        )
    users = defaultdict(list)
    for state in job.states:
        if state.device.gpu and state.device.gpu_idle_siblings and not state.pace.starting:
            users[state.host, state.device.gpu].append(state.rank)
    for (host, gpu), ranks in users.items():
        if len(ranks) > 1:
            found[Notice.SHARED_GPU] = (
                f"warning: {ranks_do(ranks, 'computes', 'compute')} on the same GPU ({gpu}) of {host} while another "
                "is idle. Give each rank the GPU of its local rank."
            )
    return found
