"""Which figures a job shows. A large job shows a bounded number of ranks, those that stand out first."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection
from typing import Any, Dict

from hvdsafe.diagnosis import slowness, warnings
from hvdsafe.diagnosis.roles import Job, Role
from hvdsafe.model.state import Phase, RankState

MOST_RANKS = 64
STATES = ("starting", "working", "waiting", "in_step", "stopped", "failed", "lost", "finished")
Figures = Dict[str, Any]
_BY_ROLE = {Role.ON_ITS_OWN: "working", Role.WAITING: "waiting", Role.UNDECIDED: "in_step", Role.FINISHED: "finished"}


def _state_name(job: Job, state: RankState) -> str:
    role = job.roles[state.rank]
    if role is Role.LOST:
        return "lost"
    if state.failed or (state.dead and state.process.status):
        return "failed"
    if state.stopped:
        return "stopped"
    is_starting = state.pace.starting or state.phase <= Phase.INIT
    return "starting" if is_starting and role is not Role.FINISHED else _BY_ROLE[role]


def _without_progress(job: Job, state: RankState) -> float:
    # Unlike the limits, this takes no notice of sections or signs of life.
    return job.now - max(state.pace.progress_at, state.pace.phase_at) if state.pid else 0.0


def of_job(job: Job, slow: Collection[int]) -> Figures:
    names = [_state_name(job, state) for state in job.states]
    splits = slowness.splits_of(job.states)
    owns = slowness.own_times(splits) if splits else []

    def of_rank(state: RankState) -> Figures:
        step, waiting = state.pace.step_time, state.pace.wait_share
        if splits:
            step = splits[state.rank].total.usual
            waiting = max(1 - owns[state.rank].seconds.usual / step, 0.0)
        return {
            "rank": state.rank,
            "host": state.host,
            "state": names[state.rank],
            "step": state.pace.step,
            "step_seconds": step,
            "no_progress_seconds": _without_progress(job, state),
            "waiting_ratio": waiting,
            "slow": state.rank in slow,
        }

    running = [state for state in job.states if state.pid and not state.stopped]
    troubled = (rank for rank, name in enumerate(names) if name in ("stopped", "failed", "lost"))
    by_interest = dict.fromkeys(itertools.chain(slow, troubled, warnings.awaited(job), range(len(names))))
    shown = sorted(itertools.islice(by_interest, MOST_RANKS))
    return {
        "no_progress_seconds": min((_without_progress(job, state) for state in running), default=0.0),
        "slow_ranks": len(slow),
        "states": collections.Counter(names),
        "ranks": [of_rank(job.states[rank]) for rank in shown],
    }
