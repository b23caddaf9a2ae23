"""Puts a verdict, the states and the evidence together as the data of report.json (see docs/reports.md)."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Dict, Tuple

from hvdsafe.diagnosis.roles import Job, describe, how_far
from hvdsafe.jobdir.store import FORMAT
from hvdsafe.model.evidence import NO_EVIDENCE, Evidence, NativeThread, PythonFrame, PythonThread
from hvdsafe.model.frames import is_ours
from hvdsafe.model.state import RankState
from hvdsafe.model.verdict import Verdict
from hvdsafe.report import headline
from hvdsafe.util import codec

Report = Dict[str, Any]

_IN_STACKS = ("python", "native", "traceback", "own_thread")


@dataclass(frozen=True)
class NativeGroup:
    ranks: Tuple[int, ...]
    threads: Tuple[NativeThread, ...]


@dataclass(frozen=True)
class StackGroup:
    """The ranks whose Python stacks are the same."""

    ranks: Tuple[int, ...]
    python: Tuple[PythonThread, ...]
    traceback: Tuple[PythonFrame, ...]
    native: Tuple[NativeGroup, ...]


def build(verdict: Verdict, job: Job, evidence: Mapping[int, Evidence], about: Mapping[str, Any]) -> Report:
    """`about` holds what does not come from the ranks: the job's name, the time, the options."""
    ranks = [rank_entry(job, state) for state in job.states]
    for entry in ranks:
        for name, value in vars(evidence.get(entry["rank"], NO_EVIDENCE)).items():
            if value and name not in _IN_STACKS:
                entry[name] = codec.encode(value)
    return {
        "format": FORMAT,
        "cause": verdict.cause.value,
        "culprits": list(verdict.culprits),
        "suspects": list(verdict.suspects),
        **headline.lines(verdict, job, evidence),
        **about,
        "ranks": ranks,
        "stacks": codec.encode(group_stacks(evidence, first=set(verdict.culprits))),
    }


def rank_entry(job: Job, state: RankState) -> dict[str, Any]:
    def age(at: float) -> float | None:
        return round(job.now - at, 3) if math.isfinite(at) else None

    entry = {
        "rank": state.rank,
        "host": state.host,
        "pid": state.pid,
        "role": job.roles[state.rank].value,
        "phase": "ended" if state.dead else "starting" if state.pace.starting else state.phase.name.lower(),
        "in": describe(state) if state.pid else "",
        "in_seconds": age(state.work.since - state.work.since_lag),
        "quiet_seconds": age(state.active_at),
        "stalled_seconds": age(state.stalled_since),
        "step": state.pace.step,
        "position": how_far(state),
    }
    optional = {
        "step_seconds": round(state.pace.step_time, 6),
        "section": state.work.section,
        "life": state.liveness.reason,
        "failed_sensor": state.liveness.failed_sensor,
        "notes": state.pace.notes,
        "held": state.process.held.value,
        "error": state.trouble.failure_text,
        "thread_error": state.trouble.thread_error,
        "last_error": state.trouble.last_error,
        "status": state.process.status,
        "wait_share": round(state.pace.wait_share, 2),
        "collectives_begun": {count.group: count.begun for count in state.groups.counts},
        "gpu_queue": [f"{call.state.value}: {call.text}" for call in state.queue.calls],
    }
    entry.update((key, value) for key, value in optional.items() if value)
    if state.device.gpu_use is not None:
        entry["gpu_use"] = state.device.gpu_use
    return entry


def group_stacks(evidence: Mapping[int, Evidence], first: set[int]) -> list[StackGroup]:
    """The ranks in `first` lead, and never share a group with others. Smaller groups come before larger ones."""
    alike: dict[object, list[int]] = {}
    for rank, found in sorted(evidence.items()):
        key = (rank in first, tuple(map(_without_our_frames, found.python)), found.traceback, found.own_thread)
        alike.setdefault(key, []).append(rank)
    ordered = sorted(alike.values(), key=lambda ranks: (ranks[0] not in first, len(ranks), ranks[0]))
    groups = [_group(ranks, evidence) for ranks in ordered]
    return [group for group in groups if group.python or group.traceback or group.native]


def _without_our_frames(thread: PythonThread) -> tuple[PythonFrame, ...]:
    # Ranks that poll in the same barrier are caught at different lines of it.
    return tuple(frame for frame in thread.frames if not is_ours(frame.file))


def _group(ranks: list[int], evidence: Mapping[int, Evidence]) -> StackGroup:
    alike: dict[tuple[NativeThread, ...], list[int]] = {}
    for rank in ranks:
        if evidence[rank].native:
            alike.setdefault(evidence[rank].native, []).append(rank)
    native = tuple(NativeGroup(tuple(same), threads) for threads, same in alike.items())
    first = evidence[ranks[0]]
    return StackGroup(tuple(ranks), (*filter(None, [first.own_thread]), *first.python), first.traceback, native)
