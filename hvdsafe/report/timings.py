"""The file in which learned timings pass from one run to the next."""

from __future__ import annotations

import math
from pathlib import Path

from hvdsafe.diagnosis.learning import MAX_KINDS, Timing, Timings
from hvdsafe.errors import FileError
from hvdsafe.report import store


def load(path: Path) -> Timings:
    """No file means a first run. A damaged one raises FileError."""
    if not path.exists():
        return Timings()
    known = {}
    for kind, entry in list(store.read_json(path, {"timings": dict})["timings"].items())[:MAX_KINDS]:
        runs, longest = (entry.get("runs"), entry.get("longest")) if isinstance(entry, dict) else (None, None)
        if not isinstance(runs, int) or not isinstance(longest, (int, float)) or not 0 <= longest < math.inf:
            raise FileError(f"{path} has a damaged entry for '{kind}'.")
        known[kind] = Timing(runs, longest)
    return Timings(known)


def save(path: Path, timings: Timings) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    store.write_json(path, {"timings": {kind: timing._asdict() for kind, timing in timings.known.copy().items()}})
