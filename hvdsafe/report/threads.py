"""The stacks of a report as text."""

from __future__ import annotations

import enum
import itertools
import re
import textwrap
from collections.abc import Iterator, Sequence

from hvdsafe.diagnosis import stacks
from hvdsafe.model.evidence import (
    NATIVE_THREAD_NAME,
    OWN_THREAD_NAME,
    Child,
    NativeFrame,
    NativeThread,
    PythonFrame,
    PythonThread,
)
from hvdsafe.model.frames import is_ours, is_users, short_path
from hvdsafe.report.build import StackGroup
from hvdsafe.util.text import name_ranks, shorten

_WIDTH = 118
_INTERPRETER = re.compile(
    r"_?Py[A-Z_]|.*vectorcall|(pymain|run_eval|slot_tp|cfunction|method|ffi|_?pyrun|_ctypes|_call_function)_"
    r"|(run_mod|do_call_core|call_function|function_code_fastcall|_start|start_thread|(__)?clone3?|__libc_start)"
    r"|std::_Function_handler|.*PThread::ThreadFn|.*pybind11::"
)


class Detail(enum.IntEnum):
    BRIEF = enum.auto()  # a rank that only waits, in the log
    TELLING = enum.auto()  # a culprit in the log
    FULL = enum.auto()  # all but the interpreter's frames and idle threads
    EVERYTHING = enum.auto()


def of_group(group: StackGroup, detail: Detail) -> Iterator[str]:
    if group.traceback:
        yield "  Traceback:"
        yield from _python_frames(group.traceback, detail)
    if detail >= Detail.FULL or not group.traceback:
        yield from _python_threads(group.python, detail)
    if detail >= Detail.TELLING:
        for native in group.native if detail >= Detail.FULL else group.native[:1]:
            whose = f" of {name_ranks(native.ranks)}" if native.ranks != group.ranks else ""
            yield from _native_threads(native.threads, whose, detail)


def of_children(children: Sequence[Child], rank: int, detail: Detail) -> Iterator[str]:
    for child in children:
        title = f"  Child process {child.pid} ({child.name}){_and_more(child.count)} of rank {rank}"
        if stacks.awaits_work(child) and detail < Detail.EVERYTHING:
            yield f"{title}: idle"
            continue
        title += ", stopped" if child.is_stopped else ""
        yield title + (f", waiting for {child.blocker.target}" if child.blocker else "") + (":" if child.frames else "")
        yield from _python_frames(child.frames, detail)


def _python_threads(threads: Sequence[PythonThread], detail: Detail) -> Iterator[str]:
    idle = [thread for thread in threads if stacks.is_idle_in_python(thread) and detail < Detail.EVERYTHING]
    for thread in threads:
        has_users_code = any(is_users(frame.file) for frame in thread.frames)
        is_telling = has_users_code or thread.name == OWN_THREAD_NAME
        is_wanted = thread.main or detail >= (Detail.TELLING if is_telling else Detail.FULL)
        if is_wanted and thread not in idle:
            yield f"  {_title('Python', thread)}"
            yield from _python_frames(thread.frames, detail)
    if idle and detail is Detail.FULL:
        yield _idle("Python", idle)


def _native_threads(threads: Sequence[NativeThread], whose: str, detail: Detail) -> Iterator[str]:
    ordered = sorted(threads, key=lambda one: (not stacks.is_executing(one), not one.main, stacks.is_idle(one)))
    idle = [thread for thread in ordered if stacks.is_idle(thread) and detail < Detail.EVERYTHING]
    shown = [thread for thread in ordered if thread not in idle]
    for thread in shown if detail >= Detail.FULL else shown[:3]:
        yield f"  {_title('Native', thread, whose)}"
        yield from _native_frames(thread.frames, detail)
    if idle and detail is Detail.FULL:
        yield _idle("native", idle, whose)


def _idle(kind: str, threads: Sequence[PythonThread | NativeThread], whose: str = "") -> str:
    names = shorten(", ".join(sorted({thread.name for thread in threads})), 70)
    return f"  Idle {kind} threads{whose}: {sum(thread.count for thread in threads)} ({names})"


def _and_more(count: int) -> str:
    return f" and {count - 1} more" if count > 1 else ""


def _title(kind: str, thread: PythonThread | NativeThread, whose: str = "") -> str:
    if thread.main:
        return f"{kind}, main thread{whose}:"
    name = NATIVE_THREAD_NAME if thread.name == "(foreign)" else thread.name  # in reports of version 0.1
    return f"{kind}, thread {name}{_and_more(thread.count)}{whose}:"


def _python_frames(frames: Sequence[PythonFrame], detail: Detail) -> Iterator[str]:
    is_full = detail >= Detail.FULL

    def show(frame: PythonFrame) -> str:
        file = frame.file if is_full else short_path(frame.file)
        return f"{file}:{frame.line} in {frame.function}"

    users = [index for index, frame in enumerate(frames) if is_users(frame.file)]
    library = [index for index, frame in enumerate(frames) if not is_ours(frame.file)]
    outside_frameworks = [index for index in library if not re.search(r"/(tensorflow|torch)/|^<", frames[index].file)]
    kept = {*(users or outside_frameworks)[-6:], *library[-1:]} or {len(frames) - 1}
    yield from _with_gaps(list(map(show, frames)), set(range(len(frames))) if is_full else kept)


def _native_frames(frames: Sequence[NativeFrame], detail: Detail) -> Iterator[str]:
    if detail < Detail.FULL:
        telling = [index for index, frame in enumerate(frames) if frame.symbol != "???" and not _is_interpreters(frame)]
        ops = [index for index in telling if "Compute(" in frames[index].symbol]
        shown = [f"{_plain_symbol(frame.symbol)} ({frame.library})" for frame in frames]
        yield from _with_gaps(shown, {*telling[-4:], *ops[-1:]})
        return
    for is_folded, group in itertools.groupby(frames, lambda frame: detail is Detail.FULL and _is_interpreters(frame)):
        run = list(group)
        if is_folded and len(run) > 1:
            yield f"    ... {len(run)} frames of the interpreter"
        else:
            yield from (f"    {frame.symbol} ({frame.library})" for frame in run)


def _is_interpreters(frame: NativeFrame) -> bool:
    # Its static functions have all sorts of names, but they are in its file.
    return frame.library.startswith(("python", "libpython")) or bool(_INTERPRETER.match(frame.symbol))


def _plain_symbol(symbol: str) -> str:
    """Returns it without template and call arguments."""
    symbol = symbol.replace("(anonymous namespace)::", "")
    removed = 1
    while removed:
        symbol, removed = re.subn(r"<[^<>]*>|\([^()]*\)", "", symbol)
    name = re.sub(r" const$", "", re.split(r"[<(@]", symbol)[0])
    return textwrap.shorten(name, _WIDTH) or symbol[:_WIDTH]


def _with_gaps(shown: list[str], kept: set[int]) -> Iterator[str]:
    previous = None
    for index, line in enumerate(shown):
        if index in kept:
            gap = "... " if previous is not None and index > previous + 1 else ""
            yield f"    {gap}{line}"
            previous = index
