"""The files that monitors leave in the job's folder while it runs, from which a report can be put together.

Before init has returned they are also the only way in which monitors learn of each other.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from hvdsafe.diagnosis.evidence import Evidence
from hvdsafe.diagnosis.state import RankState
from hvdsafe.errors import FileError
from hvdsafe.link import wire
from hvdsafe.link.topology import MAX_RANKS
from hvdsafe.report import store

_FIELDS = {"rank": int, "size": int, "states": list, "evidence": dict, "about": dict}


class Traces(NamedTuple):
    size: int
    states: dict[int, RankState]
    evidence: dict[int, Evidence]
    about: dict[str, Any]


def path_of(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.json"


def write(
    folder: Path, rank: int, now: float, states: Iterable[RankState], evidence: Evidence, about: dict[str, Any]
) -> None:
    packed = [wire.pack_state(state, now) for state in states]
    content = {"rank": rank, "size": about["size"], "states": packed, "evidence": evidence, "about": about}
    store.write_json(path_of(folder, rank), content)


def read(folder: Path, now: float, written_since: float = 0.0) -> Traces:
    """Takes each file as written `now`. A rank's own word beats its hub's, and damaged files are passed over."""
    size, about = 0, {}
    states: dict[int, RankState] = {}
    evidence: dict[int, Evidence] = {}
    for path in sorted(folder.glob("rank-*.json")):
        with contextlib.suppress(FileError, OSError, wire.Malformed):
            if path.stat().st_mtime < written_since:
                continue
            trace = store.read_json(path, _FIELDS)
            size, about = min(trace["size"], MAX_RANKS), trace["about"]
            for state in [wire.unpack_state(packed, now, size) for packed in trace["states"]]:
                if state.rank == trace["rank"] or state.rank not in states:
                    states[state.rank] = state
            evidence[trace["rank"]] = trace["evidence"]
    return Traces(size, states, evidence, about)
