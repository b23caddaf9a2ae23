"""Takes the stacks of the child processes that a rank waits for, such as a DataLoader's workers. None is stopped."""

from __future__ import annotations

import dataclasses
import json
import subprocess
from collections.abc import Collection, Sequence
from typing import Any

import psutil

from hvdsafe.diagnosis import stacks
from hvdsafe.model.evidence import Child, Evidence, PythonFrame
from hvdsafe.monitor.collect import blockers
from hvdsafe.util import codec, debug, processes, spawn

LIMIT = 6.0
_MOST_LOOKED_AT = 64
_MOST_KEPT = 8
_MAX_FRAMES = 60
_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


def look_at(awaited: Collection[int]) -> Evidence:
    names = _with_descendants(awaited)
    if not names:
        return Evidence()
    frames, problem = main_threads(list(names))
    alike: dict[object, Child] = {}
    for pid, (name, is_stopped) in names.items():
        own = _after_the_fork(frames.get(pid, ()))[-_MAX_FRAMES:]
        first = alike.get((name, own, is_stopped)) or Child(pid, name, 0, own, is_stopped=is_stopped)
        alike[name, own, is_stopped] = dataclasses.replace(first, count=first.count + 1)
    kept = sorted(alike.values(), key=lambda child: (not child.is_stopped, stacks.awaits_work(child)))[:_MOST_KEPT]
    missing = (f"the stacks of its child processes: {problem}",) if problem else ()
    return Evidence(children=tuple(map(_with_blocker, kept)), missing=missing)


def _with_descendants(pids: Collection[int]) -> dict[int, tuple[str, bool]]:
    """Returns the name of each, and whether it is stopped."""
    names: dict[int, tuple[str, bool]] = {}
    for process in sorted(processes.with_descendants(pids), key=lambda process: process.pid):
        with debug.ignoring(psutil.Error):
            if len(names) < _MOST_LOOKED_AT and process.status() != psutil.STATUS_ZOMBIE:
                names[process.pid] = process.name(), process.status() in _STOPPED
    return names


def main_threads(pids: Sequence[int]) -> tuple[dict[int, tuple[PythonFrame, ...]], str]:
    """Returns the Python stack of each process's main thread, and what kept some from being read."""
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    helper = spawn.start("hvdsafe.monitor.collect.native", "--children", *map(str, pids), **pipes)
    try:
        output, problem = helper.communicate(timeout=LIMIT)[0], ""
    except subprocess.TimeoutExpired as error:
        helper.kill()
        output, problem = error.stdout or b"", f"pystack did not finish in {LIMIT:g}s"
    frames = {}
    for line in output.split(b"\n")[:-1]:
        pid, stack = json.loads(line)
        if stack is None:
            problem = "ptrace is forbidden for them"
        else:
            frames[pid] = tuple(codec.decode(PythonFrame, frame) for frame in stack)
    return frames, problem


def _after_the_fork(frames: tuple[PythonFrame, ...]) -> tuple[PythonFrame, ...]:
    # A forked worker's stack begins with that of the line that started it.
    starts = [index for index, frame in enumerate(frames) if frame.file.endswith("/multiprocessing/process.py")]
    return frames[starts[-1] + 1 :] if starts else frames


def _with_blocker(child: Child) -> Child:
    found = () if stacks.awaits_work(child) or child.is_stopped else blockers.find(child.pid, [child.pid])
    return dataclasses.replace(child, blocker=found[0] if found else None)
