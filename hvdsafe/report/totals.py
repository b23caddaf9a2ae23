"""Sums up many reports: by cause, by the culprits' hosts, and in the rank-hours that were spent waiting."""

from __future__ import annotations

import datetime
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Callable, NamedTuple

from hvdsafe.report.build import Report
from hvdsafe.report.render import name_of

_UNDATED = datetime.datetime.fromtimestamp(0, datetime.timezone.utc)


class Incident(NamedTuple):
    time: str
    name: str
    job: str
    cause: str
    summary: str
    where: str
    hosts: list[str]  # of the culprits
    seconds: float  # the longest wait
    rank_hours: float
    report: str


def incident(report: Report, path: str) -> Incident:
    """Returns what the sums need of one report. Raises one of `store.DAMAGE` if that is damaged."""
    culprits = set(report["culprits"])
    hosts = sorted({str(entry["host"]) for entry in report["ranks"] if entry["rank"] in culprits and entry["host"]})
    # The first release kept only the time since a rank's last sign of life.
    waits = [
        entry.get("stalled_seconds", entry["quiet_seconds"]) for entry in report["ranks"] if entry["phase"] != "ended"
    ]
    waits = [max(wait, 0.0) for wait in waits if wait is not None]
    if not math.isfinite(sum(waits)):
        raise ValueError("a time is not a number")
    time, job, where = (str(report.get(key) or "") for key in ("time", "job", "where"))
    longest, hours = max(waits, default=0.0), round(sum(waits) / 3600, 6)
    return Incident(time, name_of(report), job, report["cause"], report["summary"], where, hosts, longest, hours, path)


def of(incidents: Sequence[Incident]) -> dict[str, Any]:
    """Returns the data of `hvdsafe history --json`."""
    ordered = list(_each_wait_once(sorted(incidents, key=_moment, reverse=True)))
    dates = [found.time for found in ordered if found.time]
    return {
        "reports": len(ordered),
        "rank_hours": _hours(ordered),
        "first": dates[-1] if dates else None,
        "latest": dates[0] if dates else None,
        "by_cause": _rows("cause", ordered, lambda found: [found.cause], lambda found: found.hosts),
        "by_host": _rows("host", ordered, lambda found: found.hosts, lambda found: [found.cause]),
        "incidents": [found._asdict() for found in ordered],
    }


def in_words(summed: Mapping[str, Any]) -> str:
    count = f"{summed['reports']:,} report{'s' * (summed['reports'] != 1)}"
    span = f" from {summed['first'][:10]} to {summed['latest'][:10]}" if summed["first"] else ""
    return f"{count}{span}, with {summed['rank_hours']:,.2f} rank-hours spent waiting."


def most_common(counts: Mapping[str, int]) -> str:
    """`counts` has the largest first."""
    told = [f"{name} ({count})" for name, count in counts.items()]
    return ", ".join(told[:3]) + (f" and {len(told) - 3} more" if told[3:] else "")


def _each_wait_once(newest_first: Sequence[Incident]) -> Iterator[Incident]:
    # Under action="warn", one stall can have several reports, and the last one has all of its time.
    began: dict[Path, float] = {}
    for found in newest_first:
        folder, at = Path(found.report).parent, _moment(found).timestamp()
        is_counted = at >= began.get(folder, math.inf)
        began[folder] = min(at - found.seconds, began.get(folder, math.inf))
        yield found._replace(rank_hours=0.0) if is_counted else found


def _moment(found: Incident) -> datetime.datetime:
    try:
        return datetime.datetime.strptime(found.time, "%Y-%m-%dT%H:%M:%S%z")
    except ValueError:
        return _UNDATED


def _hours(incidents: Sequence[Incident]) -> float:
    return round(sum(found.rank_hours for found in incidents), 6)


def _rows(
    title: str,
    newest_first: Sequence[Incident],
    keys: Callable[[Incident], list[str]],
    others: Callable[[Incident], list[str]],
) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for found in newest_first:
        for key in keys(found):
            groups[key].append(found)
    rows = []
    for key, group in sorted(groups.items(), key=lambda item: (-len(item[1]), -_hours(item[1]), item[0])):
        counts = dict(Counter(other for found in group for other in others(found)).most_common())
        rows.append(
            {title: key, "reports": len(group), "rank_hours": _hours(group), "latest": group[0].time, "with": counts}
        )
    return rows
