"""Merges the ranks' Python stacks into a tree, which forks where they part."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from hvdsafe.diagnosis.stacks import is_idle_in_python
from hvdsafe.model.evidence import PythonFrame
from hvdsafe.model.frames import is_ours, is_users
from hvdsafe.report import render
from hvdsafe.report.build import Report
from hvdsafe.util.text import name_ranks

_MOST_FORKS = 6
_SHORTEST_FOLD = 3  # frames of libraries in a row


class _Stack(NamedTuple):
    ranks: tuple[int, ...]
    frames: tuple[PythonFrame, ...]


class Run(NamedTuple):
    """Frames in a row that are all the user's, or all not."""

    frames: list[PythonFrame]
    is_users: bool

    @property
    def is_folded(self) -> bool:
        return not self.is_users and len(self.frames) >= _SHORTEST_FOLD


class Branch(NamedTuple):
    title: str
    has_culprit: bool
    is_only_culprits: bool
    runs: list[Run]
    forks: list[Branch]
    left_out: str  # the ranks of further forks


def of(report: Report) -> list[Branch]:
    """Returns a tree for the main threads, one for tracebacks, and one for the other threads that are not idle."""
    kinds: dict[str, list[_Stack]] = {"Traceback": [], "Main thread": [], "Other threads": []}
    for group in render.groups(report["stacks"]):
        kinds["Traceback"] += [_Stack(group.ranks, group.traceback)] if group.traceback else []
        for thread in group.python:
            frames = tuple(frame for frame in thread.frames if not is_ours(frame.file))
            if frames and not is_idle_in_python(thread):
                kinds["Main thread" if thread.main else "Other threads"].append(_Stack(group.ranks, frames))
    culprits = set(report["culprits"])
    return [_branch(f"{kind} of ", stacks, culprits) for kind, stacks in kinds.items() if stacks]


def _ranks(stacks: Sequence[_Stack]) -> set[int]:
    return {rank for stack in stacks for rank in stack.ranks}


def _branch(prefix: str, stacks: Sequence[_Stack], culprits: set[int]) -> Branch:
    shared = 0
    for frames in zip(*(stack.frames for stack in stacks)):
        if len(set(frames)) > 1:
            break
        shared += 1
    by_next = defaultdict(list)
    for stack in stacks:
        if stack.frames[shared:]:
            by_next[stack.frames[shared]].append(_Stack(stack.ranks, stack.frames[shared:]))
    forks = sorted(by_next.values(), key=lambda fork: (culprits.isdisjoint(_ranks(fork)), -len(_ranks(fork))))
    ranks, rest = _ranks(stacks), _ranks([stack for fork in forks[_MOST_FORKS:] for stack in fork])
    return Branch(
        title=prefix + name_ranks(ranks),
        has_culprit=not culprits.isdisjoint(ranks),
        is_only_culprits=ranks <= culprits,
        runs=_runs(stacks[0].frames[:shared]),
        forks=[_branch("", fork, culprits) for fork in forks[:_MOST_FORKS]],
        left_out=name_ranks(rest) if rest else "",
    )


def _runs(frames: Sequence[PythonFrame]) -> list[Run]:
    by_owner = itertools.groupby(frames, lambda frame: is_users(frame.file))
    return [Run(list(run), is_own) for is_own, run in by_owner]
