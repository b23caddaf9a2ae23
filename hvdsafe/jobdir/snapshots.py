"""The file that each monitor keeps in the job's folder, from which a report can be put together.

Until the monitors have met, these files are also the only way in which they learn of each other.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Dict, Optional, Tuple

from hvdsafe.diagnosis.roles import Job
from hvdsafe.errors import FileError
from hvdsafe.jobdir import store
from hvdsafe.link import wire
from hvdsafe.link.topology import MAX_RANKS
from hvdsafe.model.evidence import Evidence
from hvdsafe.model.state import Phase, Process, RankState, Waiting
from hvdsafe.util import codec, debug

_OLD_STALL = 60.0  # the default warn_after of version 0.1
_NO_WORK = ("starting or ending", "resuming")
_POLLING = ("printing", "getting messages", "hidden by a failed sensor")


@dataclass(frozen=True)
class _File:
    rank: int
    size: int
    states: Tuple[Any, ...]  # packed
    evidence: Evidence
    about: Dict[str, Any]
    is_stalled: Optional[bool] = None  # version 0.1 shows that only by the stacks that it keeps then


@dataclass
class Snapshots:
    size: int = 0
    states: Dict[int, RankState] = field(default_factory=dict)
    evidence: Dict[int, Evidence] = field(default_factory=dict)
    about: Dict[str, Any] = field(default_factory=dict)
    was_moving: bool = False  # some rank was not stalled when its file was written

    def complete(self, job: Job, own: RankState) -> Job:
        """Returns the job with these states in place of those that a monitor without a link lacks."""
        # Once its rank is through init, so are all: one without a file only has a folder that it cannot see.
        unseen = Process(is_unwatched=own.phase > Phase.INIT)
        states = [
            state if state.pid else self.states.get(state.rank) or state._replace(process=unseen)
            for state in job.states
        ]
        return Job(job.now, states, job.limits)


def path_of(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.json"


def exist_in(folder: Path) -> bool:
    return any(folder.glob("rank-*.json"))


def write(
    path: Path, own: RankState, others: Iterable[RankState], stacks: Evidence | None, about: dict[str, Any]
) -> None:
    """`stacks` is None unless the rank is stalled."""
    packed = tuple(wire.pack_state(state, own.seen_at) for state in (*others, own))
    content = _File(own.rank, about["size"], packed, stacks or Evidence(), about, is_stalled=stacks is not None)
    store.write_json(path, codec.encode(content))


def read(folder: Path, now: float, written_since: float = 0.0) -> Snapshots:
    """Takes each file as written `now`. A rank's own word beats its hub's, and damaged files are passed over."""
    found = Snapshots()
    for path in sorted(folder.glob("rank-*.json")):
        with debug.ignoring(FileError, OSError, codec.Malformed):
            if path.stat().st_mtime >= written_since:
                _add(found, codec.decode(_File, store.read_json(path, {})), now)
    return found


def _with_liveness(packed: Any) -> Any:
    """Converts a state from a release that stored the sign of life in place of the kind of waiting."""
    if not isinstance(packed, dict) or "waiting_since" in packed:
        return packed
    kept = {name: value for name, value in packed.items() if name not in ("life", "evidence", "advanced_at")}
    ages = [packed[name] for name in ("progress_at", "phase_at", "excused_at") if name in packed]
    with debug.ignoring(KeyError, TypeError):
        if packed["life"] not in _NO_WORK and packed["alive_at"] < min(ages, default=math.inf):
            waiting = Waiting.POLLING if packed["life"] in _POLLING else Waiting.OPAQUE
            kept.update(waiting=waiting.value, reason=packed.get("evidence") or f"it is {packed['life']}")
    return kept


def _add(found: Snapshots, file: _File, now: float) -> None:
    size = min(file.size, MAX_RANKS)
    states = {
        state.rank: state for state in (wire.unpack_state(_with_liveness(packed), now, size) for packed in file.states)
    }
    if file.rank not in states:
        raise codec.Malformed("it lacks its own rank")
    own = states[file.rank]
    found.size, found.about = size, file.about
    found.states = {**states, **found.states, own.rank: own}
    found.evidence[own.rank] = file.evidence
    is_stalled = file.is_stalled
    if is_stalled is None:
        is_stalled = bool(file.evidence.python) or now - own.active_at >= _OLD_STALL
    found.was_moving |= not (is_stalled or own.stopped or own.finished)
