"""Which ranks may save the job's work, and what shows that the step they are in has changed no weight."""

from __future__ import annotations

import math

from hvdsafe.diagnosis.blame import raised_in_its_last_collective
from hvdsafe.diagnosis.roles import Job
from hvdsafe.model.causes import Cause
from hvdsafe.model.state import Doing, Failure, RankState
from hvdsafe.model.verdict import Verdict


def is_wanted(job: Job) -> bool:
    return any(state.limit.rescue_seconds for state in job.states)


def candidates(verdict: Verdict, job: Job) -> list[RankState]:
    """Returns the best first.

    A rank that has not trained may not have loaded its checkpoint yet, and would save over it.
    """
    culprits, suspects = set(verdict.culprits), set(verdict.suspects)
    troubled_hosts = {state.host for state in job.states if state.rank in culprits}
    healthy = [
        state
        for state in job.present
        if state.limit.rescue_seconds
        and state.rank not in culprits
        and _has_trained(state)
        and not (state.stopped or state.finished)
        and state.trouble.failure in (Failure.NONE, Failure.PEER_ERROR)
    ]
    return sorted(healthy, key=lambda state: (state.rank in suspects, state.host in troubled_hosts, state.rank))


def _has_trained(state: RankState) -> bool:
    # Keras broadcasts rank 0's weights only after the first step. Plain MPI shows no reductions.
    return state.pace.reductions > 1 if state.pace.reductions else state.pace.is_warm


def absent_after(job: Job) -> float:
    """Returns the fewest reductions after which some rank has not begun another compiled step."""
    absent = [
        state
        for state in job.states
        if state.pid
        and not job.is_lost(state)
        and not (state.work.collective and state.work.doing is Doing.CALL)
        and not raised_in_its_last_collective(state)
    ]
    return min((state.pace.reductions for state in absent), default=math.inf)


def starved_after(verdict: Verdict, job: Job) -> float:
    """Returns the fewest reductions after which some rank has got no input."""
    starved = verdict.culprits if verdict.cause is Cause.INPUT_STALL else ()
    return min((job.states[rank].pace.reductions for rank in starved), default=math.inf)
