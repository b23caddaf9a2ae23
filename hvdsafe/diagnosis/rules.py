"""The order in which the rules are asked."""

from __future__ import annotations

from hvdsafe.diagnosis import backend_timeout, busy, certain, deadlines
from hvdsafe.diagnosis.roles import Job
from hvdsafe.model.verdict import Verdict


def diagnose(job: Job) -> Verdict | None:
    """The verdict, or None while the job may be healthy."""
    gave_up = backend_timeout.gave_up_waiting(job)
    if gave_up:
        return gave_up
    interrupted = certain.interruption(job)
    if interrupted:
        # A launcher answers a rank that vanished with SIGTERM for the rest, which is no interruption.
        verdict = certain.early_exit(job) if any(map(certain.vanished, job.states)) else None
        return verdict or deadlines.wind_down(job, interrupted)
    verdict = (
        certain.first_trouble(job)
        or certain.different_votes(job)
        or certain.early_exit(job)
        or deadlines.hard_deadline(job)
    )
    if verdict or busy.due_examination(job):
        return verdict
    return deadlines.gone_quiet(job) or busy.busy_too_long(job)
