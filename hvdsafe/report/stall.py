"""What is said of a job that has stalled and still runs: in its warning, its `stall` event and `hvdsafe status`."""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from typing import NamedTuple

from hvdsafe.diagnosis import deadlines, time_limits, warnings
from hvdsafe.diagnosis.roles import Job
from hvdsafe.model.causes import Cause
from hvdsafe.model.evidence import NO_EVIDENCE, Evidence
from hvdsafe.model.verdict import Verdict
from hvdsafe.report import headline
from hvdsafe.report.advice import name_hosts
from hvdsafe.util import values
from hvdsafe.util.text import duration, name_ranks

_CONDITIONS = {
    Cause.UNREACHABLE: "out of reach",
    Cause.FROZEN: "frozen",
    Cause.INPUT_STALL: "without input",
    Cause.MISMATCH: "in a different collective than the rest",
    Cause.EARLY_EXIT: "ending early",
}


class Ending(NamedTuple):
    """When the job ends if nothing changes. Both times are None if it never does."""

    text: str = ""
    seconds: float | None = None
    time: str | None = None


def ending(job: Job, ends_job: bool) -> Ending:
    """Returns when the job ends, or without `ends_job` when its report comes."""
    left, limit = time_limits.time_left(job)
    if left > values.LONGEST / 2:  # a section without a limit has the longest one
        return Ending()
    at = datetime.datetime.now().astimezone() + datetime.timedelta(seconds=left)
    act = "the job ends" if ends_job else "a report follows"
    text = f"Unless it moves, {act} in {duration(left)}, at {at:%H:%M:%S %Z} ({limit})."
    return Ending(text, round(left, 1), at.isoformat(timespec="seconds")) if ends_job else Ending(text)


def status_line(job: Job, stalled: float, end: Ending) -> str:
    who = "No rank has made" if time_limits.stalled_for(job) > stalled / 2 else "Some ranks have made no"
    return f"{who} progress for {duration(stalled)}. {end.text}".rstrip()


def warning(verdict: Verdict, job: Job, evidence: Mapping[int, Evidence], quiet: float, end: Ending) -> str:
    """Returns the text of the warning: for how long, who, where, and when the job ends."""
    opening = f"no progress for {duration(quiet)}."
    if deadlines.is_starting(job):
        opening = f"init has not finished, and nothing has happened for {duration(quiet)}."
    sooner = "A proved deadlock ends sooner." if verdict.cause is Cause.MISMATCH and end.time else ""
    sentences = [opening, _suspects(verdict, job), place_of(verdict, job, evidence), end.text, sooner]
    return " ".join(filter(None, sentences))


def place_of(verdict: Verdict, job: Job, evidence: Mapping[int, Evidence]) -> str:
    """Returns the sentences on where the named ranks are, which admit it if the line is not known."""
    named, where = verdict.named, headline.where(verdict, job, evidence)
    is_one_of_many = len(named) > 1 and verdict.cause is not Cause.MISMATCH
    told = [f"Where rank {min(named)} is: {where}." if is_one_of_many else f"Where: {where}."] if where else []
    if named and not evidence.get(min(named), NO_EVIDENCE).python:
        told.append("Its line is not known.")
    return " ".join(told)


def _suspects(verdict: Verdict, job: Job) -> str:
    if not warnings.names_a_suspect(job, verdict):
        return "No suspect yet."
    if not verdict.culprits:
        return "The ranks wait in different collectives."
    hosts = name_hosts([job.states[rank] for rank in verdict.culprits])
    parts = [name_ranks(verdict.culprits) + (f" on {hosts}" if hosts else ""), _CONDITIONS.get(verdict.cause)]
    return f"Suspect: {', '.join(filter(None, parts))}."
