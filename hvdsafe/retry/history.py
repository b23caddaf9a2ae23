"""The history of one `hvdsafe retry`: a file beside the folders of its attempts."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Optional, Tuple

from hvdsafe.errors import FileError
from hvdsafe.jobdir import store
from hvdsafe.util import codec, debug

PATTERN = "retry-*.json"


@dataclass(frozen=True)
class AttemptRecord:
    attempt: int
    time: str  # of its start
    seconds: float
    status: int
    cause: str = ""  # empty where none is known
    job: str = ""  # empty without a report
    summary: str = ""
    ranks: Tuple[int, ...] = ()  # the culprits
    hosts: Tuple[str, ...] = ()  # theirs
    notes: str = ""
    rescued_by: Optional[int] = None
    progress: str = ""  # the evidence that it got further than those before
    left_out: Tuple[str, ...] = ()
    points_to_hosts: bool = False  # the evidence does, and not to the program


@dataclass(frozen=True)
class History:
    attempts: Tuple[AttemptRecord, ...]
    outcome: str  # "restarted", "finished", "gave_up" or "interrupted"
    reason: str = ""  # for giving up


def path_in(base: Path, name: str) -> Path:
    return base / PATTERN.replace("*", name)


def write(path: Path, history: History) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    store.write_json(path, codec.encode(history))


def read(path: Path) -> History:
    content = store.read_json(path, {"attempts": list, "outcome": str})
    try:
        return codec.decode(History, content)
    except (ValueError, TypeError, LookupError) as error:
        raise FileError(f"{path} is damaged ({error}). Each attempt's report may still be whole.") from error


def all_in(base: Path) -> dict[Path, History]:
    found = {}
    for path in base.glob(PATTERN):
        with debug.ignoring(FileError):
            found[path] = read(path)
    return found


def of_job(base: Path, job: str) -> History | None:
    histories = all_in(base).values()
    return next((found for found in histories if any(record.job == job for record in found.attempts)), None)
