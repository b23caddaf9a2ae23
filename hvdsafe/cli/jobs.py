"""Finds the job that a command means, and asks it."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from hvdsafe.errors import FileError, UsageError
from hvdsafe.jobdir import registry, requests, snapshots, store
from hvdsafe.jobdir.requests import Kind
from hvdsafe.options import Options, resolve

# Longer than the monitors' own rounds, and than an NFS client takes to see a new file.
PATIENCE = {Kind.STATUS: 10.0, Kind.DUMP: 60.0, Kind.ABORT: 20.0}
_GLANCE = 2.5


def default_base() -> Path:
    return Path(Options(**resolve({})).dir)


def known_folders() -> list[Path]:
    """Returns the folders of jobs that have not been seen to end, whether they still run or were killed outright."""
    folders = [folder for folder in registry.names() if snapshots.exist_in(folder)]
    here = [folder.resolve() for folder in default_base().glob("*") if snapshots.exist_in(folder)]
    return list(dict.fromkeys(folders + here))


def is_running(folder: Path) -> bool:
    return requests.ask(folder, Kind.STATUS, _GLANCE) is not None


def find(job: str | None, may_guess: bool = True) -> Path:
    """Without `may_guess`, no part of a name will do, and a job that does not answer still counts as a candidate."""
    if job and os.path.isdir(job):
        inside = [folder for folder in Path(job).glob("*") if snapshots.exist_in(folder)]
        candidates = inside or [Path(job)]
    else:
        names = registry.names()
        known = {folder: (folder.name, names.get(folder), _id_in_the_scheduler(folder)) for folder in known_folders()}
        candidates = [folder for folder in known if job is None or job in known[folder]]
        if job is not None and may_guess and not candidates:
            candidates = [folder for folder in known if any(job in name for name in known[folder] if name)]
    if len(candidates) > 1 and may_guess:
        candidates = [folder for folder in candidates if is_running(folder)] or candidates[-1:]
    if len(candidates) > 1:
        raise UsageError(f"Several jobs may be running. Name one: {', '.join(folder.name for folder in candidates)}.")
    if not candidates:
        which = f"matches '{job}'" if job is not None else "was found"
        raise FileError(f"No running job {which}. Give its folder, or see `hvdsafe report` for one that has ended.")
    return candidates[0]


def _id_in_the_scheduler(folder: Path) -> str | None:
    found = re.fullmatch(r"(.+)-\d{8}-\d{6}-\w{4}", folder.name)
    return found[1] if found else None


def ask(folder: Path, kind: Kind) -> dict[str, Any]:
    # Only a job that has just answered is worth a long wait.
    answer = requests.ask(folder, Kind.STATUS, PATIENCE[Kind.STATUS]) if snapshots.exist_in(folder) else None
    if answer and kind is not Kind.STATUS:
        answer = requests.ask(folder, kind, PATIENCE[kind])
    if answer is None:
        has_ended = (folder / store.REPORT).exists() or not snapshots.exist_in(folder)
        state = "has ended" if has_ended else "does not answer: it was killed or suspended, or rank 0 has not started"
        raise FileError(f"Job {folder.name} {state}." + (f" See `hvdsafe report {folder}`." if folder.exists() else ""))
    return answer
