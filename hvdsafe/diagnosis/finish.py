"""Decides whether a job whose rank 0 is ending has come to a good end."""

from __future__ import annotations

from hvdsafe.diagnosis.certain import died_violently, heeds_a_signal
from hvdsafe.diagnosis.roles import Job, Role
from hvdsafe.model.state import NEVER, Phase, RankState


def has_ended_well(job: Job) -> bool:
    """Returns whether no rank has failed, was told to stop, has been lost or is left waiting."""
    return not _is_cut_short(job) and not any(state.pid for state in job.having(Role.WAITING, Role.LOST))


def is_undecided(job: Job) -> bool:
    """Returns whether some rank still runs Python, and so may yet find that rank 0 has left too early."""
    return not _is_cut_short(job) and any(state.pid and state.phase < Phase.FINALIZING for state in job.present)


def has_stragglers(job: Job) -> bool:
    """Returns whether some rank was last seen in its main program, or waiting for others."""
    running = [state for state in job.present if state.phase is Phase.RUNNING and not state.finished]
    return any(state.pid for state in running + job.having(Role.WAITING))


def _is_cut_short(job: Job) -> bool:
    first = job.states[0]
    is_through = first.phase >= Phase.EXITING or first.process.left_at > NEVER
    return not is_through or any(map(_has_failed_or_was_told_to_stop, job.states))


def _has_failed_or_was_told_to_stop(state: RankState) -> bool:
    was_told_to = heeds_a_signal(state) or state.process.is_stopping
    return state.failed or died_violently(state) or bool(state.process.status) or was_told_to
