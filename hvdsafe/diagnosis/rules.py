"""The order in which the rules are asked."""

from __future__ import annotations

from hvdsafe.diagnosis import backend_timeout, certain, deadlines, time_limits
from hvdsafe.diagnosis.roles import Job
from hvdsafe.model.causes import Cause
from hvdsafe.model.verdict import Spared, Verdict
from hvdsafe.util.text import duration


def diagnose(job: Job) -> Verdict | Spared:
    """Decides whether to end the job, and gives the reason either way."""
    gave_up = backend_timeout.gave_up_waiting(job)
    if gave_up:
        return gave_up
    interrupted = certain.interruption(job)
    if interrupted:
        # A launcher answers a rank that vanished with SIGTERM for the rest, which is no interruption.
        verdict = certain.early_exit(job) if any(map(certain.vanished, job.states)) else None
        return verdict or deadlines.wind_down(job, interrupted) or Spared("it was told to end, and may be saving")
    verdict = (
        certain.first_trouble(job)
        or certain.different_votes(job)
        or certain.early_exit(job)
        or deadlines.hard_deadline(job)
    )
    return verdict or time_limits.decide(job)


def on_request(job: Job) -> Verdict:
    """Returns the verdict on a job that is spared, and that its user ends with `hvdsafe abort`."""
    stalled = time_limits.longest_stall(job)
    if not stalled and not any(state.stopped for state in job.present):
        return Verdict(Cause.MANUAL, (), "it was ended with `hvdsafe abort`", final=True)
    why = f"ended with `hvdsafe abort` after {duration(stalled)} without progress"
    return time_limits.blame_now(job, stalled, why, ignoring=set())
