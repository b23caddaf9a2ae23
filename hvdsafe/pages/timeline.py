"""Lays out a report's last minutes: a lane for each group of ranks, and their step times.

Times are seconds before the report, and places are percentages of the width or the height.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Dict, NamedTuple

from hvdsafe.report.build import Report
from hvdsafe.util.text import duration, name_ranks, step_duration

_Entry = Dict[str, Any]
_MOST_LANES = 6  # each for culprits, suspects and the others
_LONGEST_TITLE = 22
_MOST_LINES = 3
_PAUSE_FACTOR = 3  # a gap between two looks or steps that is this much longer than usual is a pause
_LABELLED_WIDTH = 12.0
_TICKS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600)


class Span(NamedTuple):
    left: float
    width: float
    kind: str  # "steps", "pause" or "stall"
    text: str

    @property
    def has_room(self) -> bool:
        return self.width >= _LABELLED_WIDTH


class Lane(NamedTuple):
    title: str
    note: str
    standing: str  # "culprit", "suspect" or "other"
    sample: _Entry  # the rank that stands for all
    spans: Sequence[Span] = ()


class Tick(NamedTuple):
    place: float
    text: str


class Lanes(NamedTuple):
    shown: list[Lane]
    ticks: list[Tick]


class Line(NamedTuple):
    lane: Lane
    points: list[tuple[float, float]]


class Chart(NamedTuple):
    lines: list[Line]
    times: list[Tick]
    levels: list[Tick]


def lanes(report: Report) -> Lanes:
    """Returns a lane for each group of ranks that are in the same call, those of the culprits first."""
    standings = {**dict.fromkeys(report.get("suspects", ()), "suspect"), **dict.fromkeys(report["culprits"], "culprit")}
    alike = defaultdict(list)
    for entry in report["ranks"]:
        alike[standings.get(entry["rank"], "other"), entry["role"], entry["in"]].append(entry)
    shown = []
    for standing in ("culprit", "suspect", "other"):
        groups = sorted((entries for key, entries in alike.items() if key[0] == standing), key=len, reverse=True)
        if len(groups) > _MOST_LANES:
            rest = groups[_MOST_LANES - 1 :]
            mixed = {"in": f"{len(rest)} other places", "role": "in smaller groups"}
            groups[_MOST_LANES - 1 :] = [[{**entry, **mixed} for entries in rest for entry in entries]]
        shown += [_lane(standing, entries) for entries in groups]
    pasts = [_past(lane.sample) for lane in shown]
    seconds = max([1.0, *(began for past in pasts for began, *_ in past)])
    for index, past in enumerate(pasts):
        spans = [Span(_place(began, seconds), (began - ended) / seconds * 100, *rest) for began, ended, *rest in past]
        shown[index] = shown[index]._replace(spans=spans)
    return Lanes(shown, _times(seconds, 0.0))


def _lane(standing: str, entries: list[_Entry]) -> Lane:
    # Only some ranks are asked for their past.
    sample = max(entries, key=lambda entry: bool(entry.get("events")))
    hosts = {entry["host"] for entry in entries}
    note = f"{sample['host'] if len(hosts) == 1 else f'{len(hosts)} hosts'}, {sample['role']}".lstrip(", ")
    ranks = name_ranks(entry["rank"] for entry in entries)
    title = ranks if len(ranks) <= _LONGEST_TITLE else f"rank {sample['rank']} and {len(entries) - 1} more"
    return Lane(title, note, standing, sample)


def _past(entry: _Entry) -> list[tuple[float, float, str, str]]:
    """Returns the beginning, end, kind and text of each span. Later ones are drawn over earlier ones."""
    events = entry.get("events") or ([[entry["in_seconds"], entry["in"]]] if entry["in_seconds"] is not None else [])
    if not events:
        return []
    stays = [(began, ended, name) for (began, name), (ended, _) in zip(events, events[1:])]
    marks = [ago for ago, _ in entry.get("step_marks", ())]
    # The first release kept no marks. A rank that is seen in one short activity after another is stepping.
    gaps = list(zip(marks, marks[1:])) or [(began, ended) for began, ended, _ in stays]
    longest = _PAUSE_FACTOR * statistics.median([began - ended for began, ended in gaps] or [0.0])
    spans: list[tuple[float, float, str, str]] = []
    for began, ended in gaps:
        if began - ended <= longest:
            began = spans.pop()[0] if spans and spans[-1][1] == began else began
            spans.append((began, ended, "steps", "stepping"))
    spans += [
        (began, ended, "pause", f"{duration(began - ended)} in {name}")
        for began, ended, name in stays
        if began - ended > longest
    ]
    since = max(events[-1][0], entry["in_seconds"] or 0.0)
    if entry["phase"] == "ended":
        return [*spans, (since, 0.0, "stall", "ended")]
    return [*spans, (since, 0.0, "stall", f"{duration(since)} in {entry['in']}")]


def step_chart(shown: Sequence[Lane]) -> Chart | None:
    """Returns None if no rank has timed any steps."""
    series = [(lane, _step_times(lane.sample)) for lane in shown]
    series = [(lane, times) for lane, times in series if times][:_MOST_LINES]
    if not series:
        return None
    moments = [ago for _, times in series for ago, _ in times]
    first, last = max(moments), min(moments)
    top = _round_up(max(seconds for _, times in series for _, seconds in times))
    lines = [
        Line(lane, [(_place(ago - last, first - last), 100 - seconds / top * 100) for ago, seconds in times])
        for lane, times in series
    ]
    levels = [Tick(100 - share * 100, step_duration(top * share) if share else "0") for share in (0, 0.5, 1)]
    return Chart(lines, _times(first, last), levels)


def _step_times(entry: _Entry) -> list[tuple[float, float]]:
    marks = entry.get("step_marks", ())
    return [
        (ago, (before - ago) / steps) for (before, _), (ago, steps) in zip(marks, marks[1:]) if steps and before > ago
    ]


def _round_up(seconds: float) -> float:
    power = 10.0 ** math.floor(math.log10(seconds))
    return min(factor * power for factor in (1, 2, 4, 6, 8, 10, 20) if factor * power >= seconds)


def _place(ago: float, seconds: float) -> float:
    return 100 - ago / seconds * 100 if seconds else 50.0


def _times(first: float, last: float) -> list[Tick]:
    seconds = first - last
    step = next((step for step in _TICKS if seconds / step <= 8), 3600 * math.ceil(seconds / 8 / 3600))
    moments = range(math.ceil(last / step) * step, int(first) + 1, step)
    return [Tick(_place(ago - last, seconds), f"-{duration(ago)}" if ago else "report") for ago in moments]
