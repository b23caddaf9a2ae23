"""Follows the waits of Python threads to the threads and children that can end them.

It runs none of the program's code, and reads the variables of no frame of the program's: that would keep them alive.
"""

from __future__ import annotations

import dis
import functools
import gc
import os
import re
import subprocess
import sys
import threading
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from hvdsafe.model.frames import is_users
from hvdsafe.model.workers import Trail
from hvdsafe.util import threads

_LIBRARY = os.path.dirname(threading.__file__)
_WAIT_FILES = re.compile(
    re.escape(_LIBRARY) + r"/(threading|queue|subprocess|selectors|multiprocessing/\w+|concurrent/futures/\w+)\.py"
)
_RUNNERS = ("run", "_worker", "worker", "_bootstrap", "_bootstrap_inner")  # these call the program, in the same files
_GIVES = {"put", "put_nowait"}
_TAKES = {"get", "get_nowait", "task_done"}
_SETTLES = {"set_result", "set_exception"}
# For each of Python's waits, the methods that can end it.
_ENDED_BY = {
    "get": _GIVES,
    "put": _TAKES,
    "join": _TAKES,
    "result": _SETTLES,
    "exception": _SETTLES,
    "as_completed": _SETTLES,
    "wait": {"set", "notify", "notify_all", *_SETTLES},
    "acquire": {"release"},
}
_CALL_NOTHING = ("RESUME", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
_MPI_WAIT = re.compile(
    r"[Bb]arrier|[Bb]cast|[Aa]ll(reduce|gather|toall)v?|(Gather|Scatter)v?|Reduce|[Rr]ecv|[Ss]endrecv|Wait(all|any)?"
)
_OPAQUE = (type, types.ModuleType, types.CodeType, types.FrameType, str, bytes, int, float)
_MOST_ITEMS = 256
_MOST_OBJECTS = 1000


class PythonThread(NamedTuple):
    thread: threading.Thread | None  # None if native code started it
    frames: list[types.FrameType]  # the innermost first


def python_threads() -> dict[int, PythonThread]:
    """Those of the program, by the kernel's id."""
    ids, known = threads.native_ids(), {thread.ident: thread for thread in threading.enumerate()}
    found = {}
    for ident, innermost in threads.innermost_frames().items():
        thread = known.get(ident)
        if ident in ids and not (thread and thread.name.startswith(threads.NAME_PREFIX)):
            found[ids[ident]] = PythonThread(thread, list(threads.outwards(innermost)))
    return found


def follow(everyone: dict[int, PythonThread], training: Collection[int], in_framework: bool) -> Trail:
    unread = [number for number in training if number in everyone]
    if in_framework:
        unread += [number for number, python in everyone.items() if _runs_an_op(python)]
    awaited, possible, ends_in_python = set(unread), set(), bool(unread) and not in_framework
    is_changing = False
    while unread:
        frames = everyone[unread.pop()].frames
        waiting = _frames_of_wait(frames)
        ends_in_python = ends_in_python and bool(waiting)
        if waiting:
            is_changing = is_changing or _waits_for_absent_thread(waiting, everyone)
            found = _held_by(waiting, frames, everyone) | _able_to_end(waiting, everyone)
            unread += (found - awaited).intersection(everyone)
            awaited |= found
            if not found:
                possible |= _pool_workers(waiting, everyone)
    return Trail(tuple(sorted(awaited)), tuple(sorted(possible)), ends_in_python, is_changing)


def _waits_for_absent_thread(waiting: list[types.FrameType], everyone: dict[int, PythonThread]) -> bool:
    """Those are the moments at which the GIL is free, so with short-lived threads few looks find anything else."""
    owners = [frame.f_locals.get("self") for frame in waiting if frame.f_code.co_name in ("start", "join")]
    present = {id(python.thread) for python in everyone.values()}
    return any(issubclass(type(owner), threading.Thread) and id(owner) not in present for owner in owners)


def _runs_an_op(python: PythonThread) -> bool:
    return any(frame.f_code.co_filename.endswith("ops/script_ops.py") for frame in python.frames)


def _frames_of_wait(frames: list[types.FrameType]) -> list[types.FrameType]:
    """The innermost frames, as far as they are those of a wait in Python's own library."""
    waiting = []
    for frame in frames:
        if not _WAIT_FILES.fullmatch(frame.f_code.co_filename) or frame.f_code.co_name in _RUNNERS:
            break
        waiting.append(frame)
    return waiting


def _held_by(
    waiting: list[types.FrameType], frames: list[types.FrameType], everyone: dict[int, PythonThread]
) -> set[int]:
    """The thread or process that is joined, and the workers of the pool or of a library's loader that waits."""
    callers = [frame for frame in frames[len(waiting) :][:1] if not is_users(frame.f_code.co_filename)]
    loaders = [frame for frame in callers if any(at.f_code.co_name in ("__next__", "get") for at in frames)]
    owners = [frame.f_locals.get("self") for frame in waiting + loaders]
    process_class = getattr(sys.modules.get("multiprocessing.process"), "BaseProcess", subprocess.Popen)
    numbers = {id(python.thread): number for number, python in everyone.items() if python.thread}
    found = set()
    for held in _reachable(owners, depth=5, stop_at=(threading.Thread, subprocess.Popen, process_class)):
        if issubclass(type(held), threading.Thread):
            found.add(numbers.get(id(held)))
        elif issubclass(type(held), subprocess.Popen):
            found.add(vars(held).get("pid"))
        elif issubclass(type(held), process_class):
            found.add(getattr(vars(held).get("_popen"), "pid", None))
    return {number for number in found if isinstance(number, int)}


def _able_to_end(waiting: list[types.FrameType], everyone: dict[int, PythonThread]) -> set[int]:
    """The threads that can reach the wait's object and name a method that ends it, or were handed that method."""
    ends = [frame for frame in waiting if frame.f_code.co_name in _ENDED_BY]
    if not ends:
        return set()
    methods, variables = _ENDED_BY[ends[-1].f_code.co_name], ends[-1].f_locals
    futures = variables.get("fs")  # the program's own iterator at first, which must not be consumed
    wanted = list(futures) if isinstance(futures, (set, list, tuple)) else [variables.get("self")]
    wanted_ids, found = set(map(id, wanted)), set()
    for number, python in everyone.items():
        callers = python.frames[len(_frames_of_wait(python.frames)) :]
        own_frames = [frame for frame in callers if frame.f_code.co_filename != threading.__file__]
        ends_it = any(not methods.isdisjoint(frame.f_code.co_names) for frame in own_frames)
        for held in _reachable(_roots(python, own_frames), depth=5 if ends_it else 3):
            is_callback = type(held) is types.MethodType and id(held.__self__) in wanted_ids
            if (is_callback and held.__func__.__name__ in methods) or (ends_it and id(held) in wanted_ids):
                found.add(number)
                break
    return found


def _roots(python: PythonThread, own_frames: list[types.FrameType]) -> list[object]:
    roots: list[object] = [python.thread]
    for frame in own_frames:
        if _runs_a_future(frame):
            roots.append(frame.f_locals.get("self"))  # the piece of work, which has the future
        else:
            roots += [frame.f_globals.get(name) for name in frame.f_code.co_names]
    return roots


def _runs_a_future(frame: types.FrameType) -> bool:
    return frame.f_code.co_filename.endswith("concurrent/futures/thread.py") and frame.f_code.co_name == "run"


def _reachable(roots: Iterable[object], depth: int, stop_at: tuple[type, ...] = ()) -> Iterator[Any]:
    seen: set[int] = set()
    level = list(roots)
    for _ in range(depth + 1):
        parts: list[object] = []
        for held in level:
            if id(held) in seen or issubclass(type(held), _OPAQUE) or held is None:
                continue
            if len(seen) == _MOST_OBJECTS:
                return
            seen.add(id(held))
            yield held
            if not issubclass(type(held), stop_at):
                parts += _parts_of(held)
        level = parts


def _parts_of(held: Any) -> list[object]:
    if type(held) is types.FunctionType:
        return list(held.__closure__ or ())  # not its globals, which lead everywhere
    for container in (dict, list, tuple, set):
        if issubclass(type(held), container) and container.__len__(held) > _MOST_ITEMS:
            return []
    return gc.get_referents(held)[:_MOST_ITEMS]


def _pool_workers(waiting: list[types.FrameType], everyone: dict[int, PythonThread]) -> set[int]:
    """For a future that is still queued or is in another process, and for a queue between processes."""
    files = " ".join(frame.f_code.co_filename for frame in waiting)
    if "/concurrent/futures/" in files:
        busy = {number for number, python in everyone.items() if any(map(_runs_a_future, python.frames))}
        return busy | _multiprocessing_children()
    return _multiprocessing_children() if "/multiprocessing/" in files else set()


def _multiprocessing_children() -> set[int]:
    # active_children() would also reap those that have ended.
    children = list(getattr(sys.modules.get("multiprocessing.process"), "_children", ()))
    pids = {getattr(vars(child).get("_popen"), "pid", None) for child in children}
    return {pid for pid in pids if isinstance(pid, int)}


def awaits_only_the_gil(frame: types.FrameType) -> bool:
    """These instructions call nothing, so a thread that stands at one was made to hand over the GIL there."""
    return frame.f_lasti >= 0 and dis.opname[frame.f_code.co_code[frame.f_lasti]] in _CALL_NOTHING


def mpi_call_in(frame: types.FrameType) -> str:
    """Guesses the blocking call of mpi4py's that the frame is in, if any. That is compiled, so it has no frame."""
    return _only_mpi_call_on_line(frame.f_code, frame.f_lasti) if "mpi4py.MPI" in sys.modules else ""


@functools.lru_cache(maxsize=64)
def _only_mpi_call_on_line(code: types.CodeType, offset: int) -> str:
    starts = [start for start, _ in dis.findlinestarts(code)]
    first = max((start for start in starts if start <= offset), default=0)
    end = min((start for start in starts if start > offset), default=len(code.co_code))
    line = [found for found in dis.get_instructions(code) if first <= found.offset < end]
    names = [found.argval for found in line if found.opname in ("LOAD_ATTR", "LOAD_METHOD")]
    is_one_call = sum(found.opname.startswith("CALL") for found in line) == 1
    return next(filter(_MPI_WAIT.fullmatch, names), "") if is_one_call else ""
