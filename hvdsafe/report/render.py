"""A report as text: in short for the job's log, in full for report.txt."""

from __future__ import annotations

import dataclasses
import re
import shlex
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from hvdsafe.model.evidence import Evidence, GpuSample
from hvdsafe.model.signatures import Term
from hvdsafe.report import threads
from hvdsafe.report.build import Report, StackGroup
from hvdsafe.report.threads import Detail
from hvdsafe.util import codec
from hvdsafe.util.text import duration, name_ranks, printable, shorten

_LOG_LINES = 90
_GROUPS_IN_LOG = 6
_HEADLINE_WIDTH = 120
_INDENT = " " * 9
_ACTIONS = {
    "abort": "ending the job. ",
    "warn": "not ending the job (action is warn). ",
    "running": "the job is still running, and has no report yet. ",
}
_EXTRAS = ("held", "notes", "error", "thread_error", "last_error")


def for_log(report: Report, path: str | None) -> str:
    body = list(details(report, full=False))
    if len(body) > _LOG_LINES - 20:
        body = [*body[: _LOG_LINES - 20], "  ..."]
    footer = f"Full report: {path}" if path else "The report could not be saved."
    return _text([*headline(report), *body, "", footer])


def in_short(report: Report, path: str | None) -> str:
    return _text([*headline(report), *([f"Full report: {path}"] if path else [])])


def in_full(report: Report) -> str:
    body = [*details(report, full=True), "", *_rank_table(report["ranks"]), ""]
    return _text([*headline(report), *body]) + origin(report)


def origin(report: Report) -> str:
    return _text([f"Job {report.get('job', '?')} ({name_of(report)}), at {report.get('time', '?')}"])


def name_of(report: Report) -> str:
    """Returns the experiment's name. Reports of earlier releases have only the script."""
    return str(report.get("name") or report.get("command") or "?")


def one_rank(report: Report, rank: int) -> str:
    entries = [entry for entry in report["ranks"] if entry["rank"] == rank]
    lines = [*_rank_table(entries), *_children(entries[0], Detail.EVERYTHING), *_findings(entries[0], full=True)]
    for group in groups(report["stacks"]):
        if rank in group.ranks:
            own = tuple(native for native in group.native if rank in native.ranks) or group.native[:1]
            lines += threads.of_group(dataclasses.replace(group, native=own), Detail.EVERYTHING)
    return _text(lines)


def stacks_only(stored: Sequence[Any], full: bool) -> str:
    detail = Detail.EVERYTHING if full else Detail.TELLING
    texts = [_text([name_ranks(group.ranks), *threads.of_group(group, detail)]) for group in groups(stored)]
    return "\n".join(texts)


def groups(stored: Sequence[Any]) -> list[StackGroup]:
    return [codec.decode(StackGroup, group) for group in stored]


def _text(lines: Sequence[str]) -> str:
    return "".join(printable(line) + "\n" for line in lines)


def title(report: Report) -> str:
    return f"{_ACTIONS.get(report.get('action', ''), '')}{report['summary']}".rstrip()


def facts(report: Report) -> dict[str, str]:
    """Returns the lines of the headline that are not empty, by their labels."""
    lines = {key: shorten(report.get(key) or "", 900) for key in ("who", "where", "why", "others", "next")}
    lines.update(job=_job_line(report), rescue=shorten(report["rescue"]["text"], 1800) if report.get("rescue") else "")
    return {key: text for key, text in lines.items() if text}


def headline(report: Report) -> Iterator[str]:
    yield f"hvdsafe: {title(report)}"
    for key, text in facts(report).items():
        for index, line in enumerate(_folded(printable(text))):
            yield f"{_INDENT}{line}" if index else f"  {key:<6} {line}"


def _job_line(report: Report) -> str:
    attempt = report.get("environment", {}).get("HVDSAFE_ATTEMPT")
    parts = [report.get("name", ""), report.get("job", ""), f"attempt {attempt}" if attempt else ""]
    restarts = report.get("environment", {}).get("TORCHELASTIC_RESTART_COUNT", "0")
    if restarts != "0":
        parts.append(f"torchrun's restart {restarts}")
    if report.get("last_progress"):
        parts.append(f"last progress at {report['last_progress'].replace('T', ' ')[:19]}")
    return ", ".join(filter(None, parts))


def _folded(text: str) -> list[str]:
    """Breaks lines between clauses where that is enough, so that a search of the log finds each of them whole."""
    room = _HEADLINE_WIDTH - len(_INDENT)
    lines: list[str] = []
    for part in re.split(r"(?<=;) (?![^(]*\))| (?=\([^(]*\)$)", text):
        for clause in re.split(r"(?<=,) ", part) if len(part) > room else [part]:
            if lines and len(lines[-1]) + 1 + len(clause) <= room:
                lines[-1] += f" {clause}"
            else:
                lines += textwrap.wrap(clause, room, break_long_words=False, break_on_hyphens=False)
    return lines


def details(report: Report, full: bool) -> Iterator[str]:
    named = set(report["culprits"] or report.get("suspects", ()))
    entries = {entry["rank"]: entry for entry in report["ranks"]}
    shown, ranks_with_findings = set(), 8 if full else 1
    for group in groups(report["stacks"] if full else report["stacks"][:_GROUPS_IN_LOG]):
        is_named = group.ranks[0] in named
        if not (full or is_named or group.python or group.traceback):
            continue  # it has only native stacks, which the log has no room for
        yield from ("", name_ranks(group.ranks))
        detail = Detail.FULL if full else Detail.TELLING if is_named else Detail.BRIEF
        for rank in group.ranks[:ranks_with_findings] if is_named or full else ():
            yield from _children(entries[rank], detail)
        yield from threads.of_group(group, detail)
        if is_named or full:
            for rank in group.ranks[:ranks_with_findings]:
                shown.add(rank)
                yield from _findings(entries[rank], full)
    if full or not shown:
        for rank in sorted(named - shown)[:ranks_with_findings]:
            findings = list(_findings(entries[rank], full))
            if findings:
                yield from ("", f"rank {rank}", *findings)
    if not full and len(report["stacks"]) > _GROUPS_IN_LOG:
        yield from ("", f"{len(report['stacks']) - _GROUPS_IN_LOG} more stacks are in the full report.")


def _children(entry: dict[str, Any], detail: Detail) -> Iterator[str]:
    return threads.of_children(codec.decode(Evidence, entry).children, entry["rank"], detail)


def _findings(entry: dict[str, Any], full: bool) -> Iterator[str]:
    found, rank = codec.decode(Evidence, entry), entry["rank"]
    for blocker in found.blockers:
        thread = "The main thread" if blocker.thread == "main" else f"Thread {blocker.thread}"
        yield f"  {thread} of rank {rank} waits for {blocker.target}"
    for context in found.contexts:
        state = context.error or context.state.value
        yield f"  CUDA device {context.device} of rank {rank}: {state}, compute stream {context.compute.value}"
    for kernel in found.kernels:
        name = kernel.name if full else shorten(kernel.name, 200)
        yield f"  Kernel on CUDA device {kernel.device} of rank {rank}: {name}"
    if found.gpu_dump:
        yield f"  GPU dump of rank {rank}, for cuda-gdb: {found.gpu_dump}"
    if found.backend_records:
        yield f"  Collectives of all ranks: {Term.BACKEND_RECORD_READER.text} {shlex.quote(found.backend_records)}"
    if found.gpu:
        yield from _gpu(found.gpu)
    if found.last_words and found.last_words.tail:
        tail = found.last_words.tail if full else [shorten(line, 200) for line in found.last_words.tail[-6:]]
        yield f"  Last output of rank {rank}:"
        yield from (f"    | {line}" for line in tail)
    for note in found.missing:
        yield f"  Missing for rank {rank}: {note}"


def _gpu(gpu: GpuSample) -> Iterator[str]:
    facts = [gpu.name, gpu.uuid, "LOST" if gpu.lost else None]
    if gpu.use is not None:
        facts.append(f"{gpu.use}% busy")
    if gpu.memory_mib:
        facts.append("{} of {} MiB".format(*gpu.memory_mib))
    if gpu.ecc_errors:
        facts.append(f"{gpu.ecc_errors} uncorrected ECC errors")
    if gpu.throttling:
        facts.append("throttled by " + " and ".join(gpu.throttling))
    if gpu.one_of:
        facts.append(f"one of {gpu.one_of} that the rank has opened")
    yield f"  GPU {gpu.pci}: {', '.join(filter(None, facts)) or 'NVML gave no details'}"
    for xid, meaning in gpu.xids:
        yield f"    Xid {xid}: {meaning}"
    for holder in gpu.holders[:6]:
        name = "this rank" if holder.is_own else holder.name or ("perhaps this rank" if holder.is_own is None else "")
        yield f"    pid {holder.pid} holds {holder.mib} MiB" + (f" ({name})" if name else "")


def _rank_table(entries: Sequence[dict[str, Any]]) -> Iterator[str]:
    for entry in entries:
        place = f" in {entry['in']}" if entry["in"] else ""
        length = f" for {duration(entry['in_seconds'])}" if entry["in_seconds"] is not None and place else ""
        extras = "".join(f"; {entry[key]}" for key in _EXTRAS if key in entry)
        if "life" in entry:
            extras += f"; {duration(entry['quiet_seconds'] or 0)} ago, {entry['life']}"
        position = entry.get("position") or f"step {entry['step']}"
        where = f"{entry['host'] or '?'} pid {entry['pid'] or '?'}, {position}"
        yield f"rank {entry['rank']} ({where}): {entry['role']}{place}{length}{extras}"
