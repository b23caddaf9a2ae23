"""`hvdsafe report`: shows a report, or puts one together from the files of a job that was killed outright."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from hvdsafe.cli import files, jobs
from hvdsafe.diagnosis import time_limits
from hvdsafe.diagnosis.refine import refine
from hvdsafe.diagnosis.roles import Job, Role
from hvdsafe.errors import FileError, UsageError
from hvdsafe.jobdir import snapshots, store
from hvdsafe.model.causes import Cause
from hvdsafe.model.state import Limits, RankState
from hvdsafe.model.verdict import Verdict
from hvdsafe.pages import pages
from hvdsafe.report import build, render
from hvdsafe.report.build import Report
from hvdsafe.retry import history, history_text
from hvdsafe.util import codec, debug
from hvdsafe.util.text import duration

_WHILE_IT_RUNS = "`hvdsafe status` shows what it does now, and `hvdsafe abort` ends it with a report"


def main(given: argparse.Namespace) -> int:
    path = locate(Path(given.path) if given.path else None)
    if path.match(history.PATTERN):
        found = history.read(path)
        print(json.dumps({"retry": codec.encode(found)}) + "\n" if given.json else history_text.show(found), end="")
        return 0
    try:
        report = assemble(path, _is_running(path)) if path.is_dir() else store.read_report(path)
        print(_show(report, path, given), end="")
    except store.DAMAGE as error:
        raise FileError(f"{path} is damaged ({error!r}). report.txt beside it may still be whole.") from error
    return 0


def _is_running(folder: Path) -> bool:
    with debug.ignoring(FileError):  # a folder that may only be read
        return jobs.is_running(folder)
    return False


def _show(report: Report, path: Path, given: argparse.Namespace) -> str:
    entries = [entry for entry in report["ranks"] if given.rank in (None, entry["rank"])]
    if not entries:
        raise UsageError(f"There is no rank {given.rank}: the job had ranks 0 to {len(report['ranks']) - 1}.")
    if given.trace:
        files.write(given.trace, json.dumps(timeline(entries)))
        return f"Wrote {given.trace}. Open it in Perfetto or chrome://tracing.\n"
    if given.html:
        return files.write_page(given.html, pages.of_report(report))
    folder = (path if path.is_dir() else path.parent).resolve()
    retried = history.of_job(folder.parent, folder.name)
    if given.json:
        return json.dumps({**report, "ranks": entries, **({"retry": codec.encode(retried)} if retried else {})}) + "\n"
    if given.rank is not None:
        return render.one_rank(report, given.rank)
    shown_history = "\n" + history_text.show(retried) if retried else ""
    if given.full or path.is_dir():
        return render.in_full(report) + shown_history
    # The latest report may be an old job's.
    return render.origin(report) + render.for_log(report, str(path.with_suffix(".txt"))) + shown_history


def locate(path: Path | None) -> Path:
    """Returns a report.json, the folder of a job that has only its ranks' files, or a history of attempts without
    reports.
    """
    if path is not None and not path.is_dir():
        return path.with_suffix(".json") if path.suffix == ".txt" and path.with_suffix(".json").exists() else path
    base = path or jobs.default_base()
    found = [
        file
        for pattern in ("report.json", "rank-*.json")
        for depth in ("", "*/")
        for file in base.glob(depth + pattern)
    ]
    found += [file for file, retried in history.all_in(base).items() if _was_restarted_without_reports(retried)]
    if not found:
        raise FileError(f"There is no report in {base}. A healthy job leaves none; otherwise, give the report's path.")
    latest = max(found, key=lambda file: file.stat().st_mtime)
    if latest.match(history.PATTERN):
        return latest
    return latest.parent / store.REPORT if (latest.parent / store.REPORT).exists() else latest.parent


def _was_restarted_without_reports(retried: history.History) -> bool:
    return len(retried.attempts) > 1 and not any(record.job for record in retried.attempts)


def assemble(folder: Path, is_running: bool = False) -> Report:
    found = snapshots.read(folder, now=0.0)
    if not found.states:
        raise FileError(f"The ranks' files in {folder} are damaged or from a newer hvdsafe.")
    job = Job(0.0, [found.states.get(rank, RankState(rank)) for rank in range(found.size)], Limits(silence=3600.0))
    stalled = time_limits.stalled_for(job)
    why = f"put together from the ranks' last files{'' if is_running else ', since no report was written'}: "
    was_moving = found.was_moving or stalled <= 0
    if was_moving:
        verdict = Verdict(Cause.UNKNOWN, (), why + "the job was still moving then")
    else:
        unheard = {state.rank for state in job.having(Role.LOST)}
        verdict = time_limits.blame_now(job, stalled, why + f"no progress for {duration(stalled)} then", unheard)
    about = {**found.about, "action": "running" if is_running else "assembled"}
    report = build.build(refine(verdict, job, found.evidence), job, found.evidence, about)
    if was_moving:
        report.update(summary="The job left no report.", who="", next="ask the scheduler what ended it")
    if is_running:
        report.update(summary="" if was_moving else report["summary"], next=_WHILE_IT_RUNS)
    return report


def timeline(entries: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the activities in the Trace Event Format.

    The ranks are lined up at the moment of the report, not by their clocks.
    """
    span = max((event[0] for entry in entries for event in entry.get("events", ())), default=0.0)
    events = []
    for entry in entries:
        starts = entry.get("events") or (
            [[entry["in_seconds"], entry["in"]]] if entry["in_seconds"] is not None else []
        )
        span = max([span, *(age for age, _ in starts)])
        label = {"name": f"rank {entry['rank']} ({entry['host']})"}
        events.append({"ph": "M", "name": "process_name", "pid": entry["rank"], "args": label})
        for (age, name), (next_age, _) in zip(starts, [*starts[1:], (0.0, "")]):
            events.append(
                {"ph": "X", "name": name, "pid": entry["rank"], "tid": 0, "ts": -age, "dur": (age - next_age) * 1e6}
            )
    for event in events:
        if "ts" in event:
            event["ts"] = (span + event["ts"]) * 1e6
    return {"traceEvents": events}
