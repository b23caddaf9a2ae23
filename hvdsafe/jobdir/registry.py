"""The list of a user's running jobs, by which the command line finds them from any folder."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from hvdsafe.errors import FileError
from hvdsafe.jobdir import store
from hvdsafe.util import debug


def _home() -> Path:
    return store.state_home() / "jobs"


def register(folder: Path, about: dict[str, Any]) -> None:
    _home().mkdir(parents=True, exist_ok=True)
    kept = {key: about[key] for key in ("time", "name", "command", "size")}
    store.write_json(_home() / f"{folder.name}.json", {**kept, "job": folder.name, "folder": str(folder)})


def unregister(folder: Path) -> None:
    with debug.ignoring(OSError):
        (_home() / f"{folder.name}.json").unlink()


def names() -> dict[Path, str]:
    """Returns the experiment's name by folder, for the owner's jobs that have not been seen to end, the newest last."""
    jobs = []
    for path in _home().glob("*.json"):
        with debug.ignoring(FileError):
            jobs.append(store.read_json(path, {"job": str, "folder": str}))
    jobs.sort(key=lambda job: str(job.get("time")))
    return {Path(job["folder"]): str(job.get("name", "")) for job in jobs}
