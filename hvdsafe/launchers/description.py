"""The fields by which a file in this folder describes its launcher."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Callable, NamedTuple

from hvdsafe.util import debug


class Parent(NamedTuple):
    """How a launcher treats the process that it has started itself."""

    signals_group: bool  # its signals go to that process's whole group
    takes_signals: bool = False  # programs signal it through os.getppid(), as RETURNN does to stop torchrun


class FailureNote(NamedTuple):
    summary: str  # one line, with the path of the report
    headline: str  # the report's first lines
    failed_on: float


class Launcher(NamedTuple):
    """Each function is called in a rank, and gives None or False if the rank is not this launcher's."""

    rank_and_size: tuple[str, str] = ("", "")  # the names of the variables
    is_only_source: Callable[[], bool] = bool  # the variables of other launchers count something else
    launch_identity: Callable[[], str | None] = lambda: None  # the same on all ranks, and in no other launch
    as_parent: Callable[[], Parent | None] = lambda: None
    kills_leftovers: Callable[[], bool] = bool  # the end of the ranks also ends their monitors
    # For a launcher that keeps a summary of failures: the ranks in it, and how to give it one.
    summarized_ranks: Callable[[], range] = lambda: range(0)
    note_failure: Callable[[FailureNote], None] = lambda _: None
    # Takes a rank's pid, and gives the scheduler's name for its host. The monitor calls this one.
    host_name: Callable[[int], str] = lambda _: ""
    commands: Mapping[str, str] = {}  # its Python scripts and modules, each with the words that go before `hvdsafe run`
    process_names: tuple[str, ...] = ()  # while an ancestor of such a name is stopped, the job is suspended


def values_of(*variables: str) -> str:
    return "\0".join(os.environ.get(name, "") for name in variables)


def ancestors(pid: int, *attributes: str) -> Iterator[dict[str, Any]]:
    """Yields psutil's attributes of each, the parent first, as far up as they may be seen."""
    import psutil  # most ranks never need it, and it is slow to import

    with debug.ignoring(psutil.Error):
        process = psutil.Process(pid).parent()
        while process is not None:
            yield process.as_dict(attributes)
            process = process.parent()


def lineage(pid: int) -> list[dict[str, Any]]:
    """Returns the name and the first environment of a process and of its ancestors."""
    import psutil

    with debug.ignoring(psutil.Error):
        return [psutil.Process(pid).as_dict(("name", "environ")), *ancestors(pid, "name", "environ")]
    return []


def parent_has_name(*names: str) -> bool:
    return is_named(next(ancestors(os.getpid(), "name"), {}).get("name"), names)


def is_named(name: str | None, names: Collection[str]) -> bool:
    """Returns whether it is one of those, also with a packager's suffix, as in mpirun.openmpi and orterun_wrapper."""
    return name in names or re.split(r"[._]", name or "")[0] in names
