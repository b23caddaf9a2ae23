"""Finds the job that a command means, and asks it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from hvdsafe.errors import FileError, UsageError
from hvdsafe.options import Options, resolve
from hvdsafe.report import mailbox, store

# Longer than the monitors' own rounds, and than an NFS client takes to see a new file.
PATIENCE = {"status": 10.0, "dump": 60.0}
_GLANCE = 2.5


def default_base() -> Path:
    return Path(Options(**resolve({})).dir)


def _has_traces(folder: Path) -> bool:
    return any(folder.glob("rank-*.json"))


def known_folders() -> list[Path]:
    """Of jobs that have not been seen to end, whether they still run or were killed outright."""
    folders = []
    for job in mailbox.registered():
        if _has_traces(Path(job["folder"])):
            folders.append(Path(job["folder"]))
    here = [folder.resolve() for folder in default_base().glob("*") if _has_traces(folder)]
    return list(dict.fromkeys(folders + here))


def find(job: str | None) -> Path:
    if job and os.path.isdir(job):
        inside = [folder for folder in Path(job).glob("*") if _has_traces(folder)]
        candidates = inside or [Path(job)]
    else:
        candidates = [folder for folder in known_folders() if (job or "") in folder.name]
    if len(candidates) > 1:
        candidates = [folder for folder in candidates if mailbox.ask(folder, "status", _GLANCE)] or candidates[-1:]
    if len(candidates) > 1:
        raise UsageError(f"Several jobs are running. Name one: {', '.join(folder.name for folder in candidates)}.")
    if not candidates:
        which = f"matches '{job}'" if job else "was found"
        raise FileError(f"No running job {which}. Give its folder, or see `hvdsafe report` for one that has ended.")
    return candidates[0]


def ask(folder: Path, kind: str) -> dict[str, Any]:
    # Only a job that has just answered is worth a long wait.
    answer = mailbox.ask(folder, "status", PATIENCE["status"]) if _has_traces(folder) else None
    if answer and kind != "status":
        answer = mailbox.ask(folder, kind, PATIENCE[kind])
    if answer is None:
        has_ended = (folder / store.REPORT).exists() or not _has_traces(folder)
        state = "has ended" if has_ended else "does not answer: it was killed, is suspended, or is still in init"
        raise FileError(f"Job {folder.name} {state}." + (f" See `hvdsafe report {folder}`." if folder.exists() else ""))
    return answer
