"""Finds and kills processes, any of which may have ended meanwhile."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence

import psutil

from hvdsafe.util import debug


def children_by_parent() -> dict[int, list[int]]:
    """Returns the pids that may be seen. psutil's `children` gives up at the first that may not, as under hidepid."""
    children = collections.defaultdict(list)
    for pid in psutil.pids():
        with debug.ignoring(OSError, IndexError), open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
            children[int(stat.read(1024).rpartition(b")")[2].split()[1])].append(pid)
    return dict(children)


def family_of(pid: int, children: Mapping[int, Sequence[int]]) -> set[int]:
    """Returns it and its descendants."""
    family, unread = set(), [pid]
    while unread:
        member = unread.pop()
        if member not in family:  # a pid may have been used again during the scan
            family.add(member)
            unread += children.get(member, ())
    return family


def with_descendants(pids: Iterable[int]) -> set[psutil.Process]:
    children, family = children_by_parent(), set()
    for pid in {member for eldest in pids for member in family_of(eldest, children)}:
        with debug.ignoring(psutil.Error):
            family.add(psutil.Process(pid))
    return family


def kill_all(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with debug.ignoring(psutil.Error):
            process.kill()
