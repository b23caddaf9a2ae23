"""Decides whether a job has come to a good end, as far as rank 0's monitor can tell."""

from __future__ import annotations

from hvdsafe.diagnosis.certain import died_violently
from hvdsafe.diagnosis.roles import Job
from hvdsafe.model.state import Phase, RankState


def has_ended_well(job: Job) -> bool:
    """Returns whether rank 0 is through its program, and no rank has failed or was told to stop."""
    return job.states[0].phase >= Phase.EXITING and not any(map(_is_cut_short, job.states))


def _is_cut_short(state: RankState) -> bool:
    was_signalled = state.process.signalled_at > state.pace.progress_at
    return state.failed or died_violently(state) or bool(state.process.status) or was_signalled


def is_undecided(job: Job) -> bool:
    """Returns whether some rank still runs Python, and so may yet find that rank 0 has left too early."""
    return has_ended_well(job) and any(state.pid and state.phase < Phase.FINALIZING for state in job.present)
