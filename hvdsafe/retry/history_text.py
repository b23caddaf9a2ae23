"""The history of `hvdsafe retry` as text."""

from __future__ import annotations

from collections.abc import Sequence

from hvdsafe.model.causes import KILLED, Cause
from hvdsafe.retry.history import AttemptRecord, History
from hvdsafe.util.text import duration, printable

_HANGS = (Cause.GPU_HANG, Cause.INPUT_STALL, Cause.STUCK, Cause.FROZEN, Cause.LATE, Cause.INIT_TIMEOUT)
_KINDS = {
    **{cause.value: ("hang", "hangs") for cause in _HANGS},
    Cause.UNREACHABLE.value: ("lost host", "lost hosts"),
    Cause.GPU_ERROR.value: ("GPU error", "GPU errors"),
    Cause.CRASH.value: ("crash", "crashes"),
    Cause.EXCEPTION.value: ("exception", "exceptions"),
    KILLED: ("killed rank", "killed ranks"),
}
_OUTCOMES = {
    "restarted": "The job was started again.",
    "finished": "The job then finished.",
    "interrupted": "retry was then told to end.",
}
_LISTED = 20


def tally(failures: Sequence[AttemptRecord]) -> str:
    """Returns text such as "2 hangs, both on n7"."""
    kinds: dict[tuple[str, str], list[AttemptRecord]] = {}
    for record in failures:
        kinds.setdefault(_KINDS.get(record.cause, ("failure", "failures")), []).append(record)
    return "; ".join(f"{len(same)} {words[len(same) > 1]}{_where(same)}" for words, same in kinds.items())


def _where(records: Sequence[AttemptRecord]) -> str:
    hosts = list(dict.fromkeys(host for record in records for host in record.hosts))
    if not hosts:
        return ""
    if len(records) > 1 and all(record.hosts == (hosts[0],) for record in records):
        return f", {'both' if len(records) == 2 else 'all'} on {hosts[0]}"
    if len(records) == 1:
        return f", on {_few(hosts)}"
    counts = {host: sum(host in record.hosts for record in records) for host in hosts}
    return ", " + _few([f"{counts[host]} on {host}" for host in sorted(hosts, key=lambda host: -counts[host])])


def _few(parts: Sequence[str]) -> str:
    return ", ".join(parts[:4]) + (", ..." if len(parts) > 4 else "")


def show(history: History) -> str:
    records = history.attempts
    failures = [record for record in records if record.cause or history.outcome == "gave_up"]
    outcome = _OUTCOMES.get(history.outcome, f"retry gave up: {history.reason}.")
    lines = [f"Attempts: {tally(failures) or 'no failure'}. {outcome}"]
    if len(records) > _LISTED:
        lines.append("  ...")
    lines += [_line(record) for record in records[-_LISTED:]]
    return "".join(printable(line) + "\n" for line in lines)


def _line(record: AttemptRecord) -> str:
    ending = record.summary or ("Finished." if record.status == 0 else f"Status {record.status}, and no report.")
    details = [
        f"on {_few(record.hosts)}" if record.hosts else "",
        record.notes,
        "" if record.rescued_by is None else f"rank {record.rescued_by} saved the work",
        record.progress,
        f"ran without {_few(record.left_out)}" if record.left_out else "",
        f"job {record.job}" if record.job else "",
    ]
    listed = "; ".join(filter(None, details))
    line = f"  {record.attempt:>2}  {record.time}  {duration(record.seconds):>6}  {ending}"
    return f"{line} ({listed})" if listed else line
