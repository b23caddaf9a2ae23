"""Reads from Python's stacks which threads and children can end the waits of the training threads.

It runs none of the program's code, and reads the variables of no frame of the program's: that would keep them alive.
A queue or an event does not say who feeds it, so for those it goes by the methods that each thread's code calls.
"""

from __future__ import annotations

import dis
import functools
import os
import re
import subprocess
import sys
import threading
import types
from collections.abc import Collection
from typing import NamedTuple

from hvdsafe.model.frames import is_users
from hvdsafe.model.samples import Awaited
from hvdsafe.model.signatures import Signature
from hvdsafe.util import threads

_LIBRARY = os.path.dirname(threading.__file__)
_WAIT_FILES = re.compile(
    re.escape(_LIBRARY) + r"/(threading|queue|subprocess|selectors|multiprocessing/\w+|concurrent/futures/\w+)\.py"
)
_RUNNERS = ("run", "_worker", "worker", "_bootstrap", "_bootstrap_inner")  # these call the program, in the same files
_TAKES = {"get", "get_nowait", "task_done"}
# For each wait of a queue, an event or a semaphore, the methods that can end it.
_ENDED_BY = {
    ("queue.py", "get"): {"put", "put_nowait"},
    ("queue.py", "put"): _TAKES,
    ("queue.py", "join"): {"task_done"},
    ("threading.py", "wait"): {"set", "notify", "notify_all"},
    ("threading.py", "wait_for"): {"notify", "notify_all"},
    ("threading.py", "acquire"): {"release"},
}
_CALL_NOTHING = ("RESUME", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
_MOST_WORKERS = 256


class PythonThread(NamedTuple):
    thread: threading.Thread | None  # None if native code started it
    frames: list[types.FrameType]  # the innermost first


def python_threads() -> dict[int, PythonThread]:
    """Returns those of the program, by the kernel's id."""
    ids, known = threads.native_ids(), {thread.ident: thread for thread in threading.enumerate()}
    found = {}
    for ident, innermost in threads.innermost_frames().items():
        thread = known.get(ident)
        if ident in ids and not (thread and thread.name.startswith(threads.NAME_PREFIX)):
            found[ids[ident]] = PythonThread(thread, list(threads.outwards(innermost)))
    return found


def follow(everyone: dict[int, PythonThread], training: Collection[int], in_framework: bool) -> Awaited:
    unread = [number for number in training if number in everyone]
    if in_framework:
        unread += [number for number, python in everyone.items() if _runs_an_op(python)]
    awaited, possible, is_python_wait = set(unread), set(), bool(unread) and not in_framework
    is_changing = False
    while unread:
        frames = everyone[unread.pop()].frames
        waiting = _frames_of_wait(frames)
        is_python_wait = is_python_wait and bool(waiting)
        if waiting:
            is_changing = is_changing or _waits_for_absent_thread(waiting, everyone)
            found = _owned_workers(waiting, frames, everyone) | _able_to_end(waiting, everyone)
            unread += (found - awaited).intersection(everyone)
            awaited |= found
            if not found:
                possible |= _pool_workers(waiting, everyone)
    return Awaited(tuple(sorted(awaited)), tuple(sorted(possible)), is_python_wait, is_changing)


def _waits_for_absent_thread(waiting: list[types.FrameType], everyone: dict[int, PythonThread]) -> bool:
    # Those are the moments at which the GIL is free, so with short-lived threads few samples find anything else.
    owners = [frame.f_locals.get("self") for frame in waiting if frame.f_code.co_name in ("start", "join")]
    present = {id(python.thread) for python in everyone.values()}
    return any(issubclass(type(owner), threading.Thread) and id(owner) not in present for owner in owners)


def _runs_an_op(python: PythonThread) -> bool:
    return any(Signature.PYTHON_OP_FILE.is_in(frame.f_code.co_filename) for frame in python.frames)


def _frames_of_wait(frames: list[types.FrameType]) -> list[types.FrameType]:
    """Returns the innermost frames, as far as they are those of a wait in Python's own library."""
    waiting = []
    for frame in frames:
        if not _WAIT_FILES.fullmatch(frame.f_code.co_filename) or frame.f_code.co_name in _RUNNERS:
            break
        waiting.append(frame)
    return waiting


def _owned_workers(
    waiting: list[types.FrameType], frames: list[types.FrameType], everyone: dict[int, PythonThread]
) -> set[int]:
    """Returns the thread or process that is joined, or the workers of a pool or of a library's loader."""
    held = [frame.f_locals.get("self") for frame in waiting]
    for frame in waiting:
        if frame.f_code.co_filename.endswith("/multiprocessing/pool.py"):  # a pool, or a result that has its pool
            owner = frame.f_locals.get("self")
            held += _attributes_of(owner) + _attributes_of(getattr(owner, "_pool", None))
    for caller in frames[len(waiting) :][:1]:
        if not is_users(caller.f_code.co_filename) and any(at.f_code.co_name in ("__next__", "get") for at in frames):
            held += _attributes_of(caller.f_locals.get("self"))
    process_class = getattr(sys.modules.get("multiprocessing.process"), "BaseProcess", subprocess.Popen)
    numbers = {id(python.thread): number for number, python in everyone.items() if python.thread}
    found = set()
    for worker in held:
        if issubclass(type(worker), subprocess.Popen):
            found.add(vars(worker).get("pid"))
        elif issubclass(type(worker), process_class):
            found.add(_pid_of(worker))
        else:
            found.add(numbers.get(id(worker)))
    return {number for number in found if isinstance(number, int)}


def _attributes_of(loader: object) -> list[object]:
    """Returns them with the items of those that are lists."""
    try:
        values = list(object.__getattribute__(loader, "__dict__").values())  # past any __getattr__ of its own
    except AttributeError:
        return []
    return values + [item for value in values if type(value) is list for item in value[:_MOST_WORKERS]]


def _able_to_end(waiting: list[types.FrameType], everyone: dict[int, PythonThread]) -> set[int]:
    """Returns the thread that runs the awaited future, or those whose code calls a method that ends such a wait."""
    outermost = waiting[-1]
    if "/concurrent/futures/" in outermost.f_code.co_filename:
        futures = outermost.f_locals.get("fs")  # the program's own iterator at first, which must not be consumed
        wanted = list(futures) if isinstance(futures, (set, list, tuple)) else []
        wanted += [frame.f_locals.get("self") for frame in waiting]
        return {number for number, python in everyone.items() if _futures_run_by(python) & set(map(id, wanted))}
    methods = _ENDED_BY.get((os.path.basename(outermost.f_code.co_filename), outermost.f_code.co_name), set())
    return {number for number, python in everyone.items() if methods & _methods_called_by(python)}


def _futures_run_by(python: PythonThread) -> set[int]:
    """Returns their ids."""
    running = [frame for frame in python.frames if frame.f_code.co_filename.endswith("concurrent/futures/thread.py")]
    items = [frame.f_locals.get("self") for frame in running if frame.f_code.co_name == "run"]
    return {id(getattr(item, "future", None)) for item in items}


def _methods_called_by(python: PythonThread) -> set[str]:
    codes = [frame.f_code for frame in python.frames if not _WAIT_FILES.fullmatch(frame.f_code.co_filename)]
    return {name for code in codes for name in _methods_in(code)}


@functools.lru_cache(maxsize=1024)
def _methods_in(code: types.CodeType) -> frozenset[str]:
    instructions = dis.get_instructions(code)
    return frozenset(found.argval for found in instructions if found.opname in ("LOAD_ATTR", "LOAD_METHOD"))


def _pool_workers(waiting: list[types.FrameType], everyone: dict[int, PythonThread]) -> set[int]:
    """Returns the workers of all pools, for a result that is still queued or comes from another process."""
    files = " ".join(frame.f_code.co_filename for frame in waiting)
    if "/concurrent/futures/" not in files and "/multiprocessing/" not in files:
        return set()
    # active_children() would also reap those that have ended.
    children = list(getattr(sys.modules.get("multiprocessing.process"), "_children", ()))
    in_pools = {number for number, python in everyone.items() if any(map(_is_pools, python.frames))}
    return in_pools | set(filter(None, map(_pid_of, children)))


def _is_pools(frame: types.FrameType) -> bool:
    return frame.f_code.co_name in ("worker", "_worker") and bool(_WAIT_FILES.fullmatch(frame.f_code.co_filename))


def _pid_of(process: object) -> int | None:
    return getattr(vars(process).get("_popen"), "pid", None)


def awaits_only_the_gil(frame: types.FrameType) -> bool:
    """Returns whether it stands at an instruction that calls nothing, and so was made to hand over the GIL there."""
    return frame.f_lasti >= 0 and dis.opname[frame.f_code.co_code[frame.f_lasti]] in _CALL_NOTHING


def is_in_loop(frame: types.FrameType) -> bool:
    return any(start <= frame.f_lasti <= end for start, end in _loops_in(frame.f_code))


@functools.lru_cache(maxsize=1024)
def _loops_in(code: types.CodeType) -> list[tuple[int, int]]:
    jumps = [found for found in dis.get_instructions(code) if found.opcode in (*dis.hasjrel, *dis.hasjabs)]
    return [(jump.argval, jump.offset) for jump in jumps if jump.argval <= jump.offset]
