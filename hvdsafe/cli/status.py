"""`hvdsafe status`: a table of the ranks of a running job."""

from __future__ import annotations

import argparse
import json
import re
import shutil
import sys
import textwrap
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Dict

from hvdsafe.cli import jobs
from hvdsafe.diagnosis.roles import Role
from hvdsafe.errors import FileError
from hvdsafe.jobdir import store
from hvdsafe.jobdir.requests import Kind
from hvdsafe.report.render import name_of
from hvdsafe.util import debug
from hvdsafe.util.text import duration, name_ranks, pack_ranks, printable, shorten, step_duration

_START_LIMIT = 1800.0  # the default of startup_timeout
_MAX_ROWS = 16
_COLUMNS = {"rank": "<", "host": "<", "phase": "<", "step": ">", "per step": ">", "in": "<", "for": ">", "GPU": ">"}
_Entry = Dict[str, Any]


def main(given: argparse.Namespace) -> int:
    answers = _follow(given.job) if given.watch else [jobs.ask(jobs.find(given.job), Kind.STATUS)]
    is_terminal, shown = sys.stdout.isatty(), 0
    for answer in answers:
        if given.json:
            print(json.dumps(answer), flush=True)
            continue
        lines = view(answer, shutil.get_terminal_size().columns if is_terminal else 120)
        erase = f"\x1b[{shown}F\x1b[J" if is_terminal and shown else ""
        print(erase + "\n".join(lines), flush=True)
        shown = len(lines)
    if given.watch and not given.json:
        print("The job has ended.")
    return 0


def _follow(job: str | None) -> Iterator[dict[str, Any]]:
    while True:
        folder, answer = _await_start(job)
        with debug.ignoring(FileError):
            while True:
                yield answer
                time.sleep(1.0)
                answer = jobs.ask(folder, Kind.STATUS)
        # A job gets its name and its own folder at the end of init.
        if "job" in answer or (folder / store.REPORT).exists():
            return
        job = str(folder.parent)


def _await_start(job: str | None) -> tuple[Path, dict[str, Any]]:
    deadline, has_told = time.monotonic() + _START_LIMIT, False
    while True:
        try:
            folder = jobs.find(job)
            return folder, jobs.ask(folder, Kind.STATUS)
        except FileError:
            named = [Path(job), jobs.default_base() / job] if job else []
            has_ended = any((folder / store.REPORT).exists() for folder in named)
            if has_ended or time.monotonic() > deadline:
                raise
        if not has_told:
            print(f"Waiting for the job to start, for up to {duration(_START_LIMIT)}.", file=sys.stderr)
        has_told = True
        time.sleep(1.0)


def view(answer: dict[str, Any], width: int) -> list[str]:
    entries, awaited = answer["ranks"], set(answer["awaited"])
    table = [list(_COLUMNS)]
    slow = set(answer.get("slow", {}).get("ranks", ()))
    rows = _rows(entries, awaited | slow)
    for row in rows[:_MAX_ROWS]:
        mark = " slow" if row[0]["rank"] in slow else " *" if row[0]["rank"] in awaited else ""
        table.append([printable(cell) for cell in _cells(row, mark)])
    lines = [f"job {answer.get('job', 'in init')}, {len(entries)} ranks, {name_of(answer)}"]
    hidden = sum(map(len, rows[_MAX_ROWS:]))
    if hidden:
        lines.append(f"{hidden} more ranks are not shown; --json has them all")
    if awaited - slow:
        lines.append(f"* the others are waiting for {name_ranks(awaited)}")
    if answer.get("slow"):
        lines.append(answer["slow"]["text"])
    if answer.get("spared"):
        lines.append(answer["spared"])
    elif answer.get("stall"):
        lines.append(answer["stall"]["text"])
    title, *notes = (textwrap.wrap(printable(line), width) for line in lines)
    return [*title, *_aligned(table, width), *(line for note in notes for line in note)]


def _aligned(table: list[list[str]], width: int) -> Iterator[str]:
    """Lays the rows out in columns. The column "in" is folded if they are too wide."""
    widths = [max(map(len, column)) for column in zip(*table)]
    folded, excess = list(_COLUMNS).index("in"), sum(widths) + 2 * (len(widths) - 1) - width
    widths[folded] = max(widths[folded] - max(excess, 0), min(widths[folded], 10))
    for row in table:
        for part in textwrap.wrap(row[folded], widths[folded]) or [""]:
            row[folded] = part
            yield "  ".join(f"{cell:{side}{room}}" for cell, side, room in zip(row, _COLUMNS.values(), widths)).rstrip()
            row = [""] * len(row)


def _rows(entries: list[_Entry], awaited: set[int]) -> list[list[_Entry]]:
    """Returns a row for each rank, or in a large job for each thing that ranks do, with the awaited ones on top."""
    if len(entries) <= _MAX_ROWS:
        return [[entry] for entry in entries]
    alone = set(sorted(awaited)[: _MAX_ROWS // 2])
    groups = defaultdict(list)
    for entry in entries:
        rank = entry["rank"]
        groups[rank not in awaited, rank if rank in alone else -1, entry["phase"], entry["in"]].append(entry)
    return [groups[key] for key in sorted(groups, key=lambda key: (key[0], len(groups[key]), key[1]))]


def _cells(row: list[_Entry], mark: str) -> list[str]:
    first = row[0]
    hosts = {entry["host"] for entry in row}
    slowest = min(row, key=lambda entry: entry["step"])
    position = slowest.get("position", str(slowest["step"]))
    is_level = all(entry["step"] == slowest["step"] for entry in row)
    ranks = pack_ranks(entry["rank"] for entry in row)
    uses = [entry["gpu_use"] for entry in row if "gpu_use" in entry]
    step_time = max(entry.get("step_seconds", 0) for entry in row)
    length = max(entry["in_seconds"] or 0 for entry in row)
    return [
        (ranks if len(ranks) <= 11 else f"{len(row)} ranks") + mark,
        shorten(first["host"].partition(".")[0], 12) if len(hosts) == 1 else f"{len(hosts)} hosts",
        first["role"] if first["role"] == Role.LOST.value else first.get("held") or first["phase"],
        re.sub(r"^(step|after) ", "", position) + ("" if is_level else "+"),
        step_duration(step_time) if step_time else "-",
        shorten(first["in"], 70),
        step_duration(length) if length < 1 else duration(length),
        f"{sum(uses) // len(uses)}%" if uses else "-",
    ]
