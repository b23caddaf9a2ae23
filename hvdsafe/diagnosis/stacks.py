"""Reads from stacks what a thread waits for."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from hvdsafe.model.evidence import Child, Evidence, NativeFrame, NativeThread, PythonFrame, PythonThread
from hvdsafe.model.frames import is_ours, is_users
from hvdsafe.model.signatures import Signature

# The background threads are those of the allocator jemalloc.
_IDLE_IN_SYSTEM_LIBRARY = re.compile(r"blas_thread_server|handle_fildes_io|gomp_.*barrier_wait|background_thread")
_PYTHON_WAIT = re.compile(r"/(threading|selectors|queue|concurrent/futures/thread|multiprocessing/connection)\.py$")
_WORK_QUEUE = re.compile(r"/multiprocessing/(connection|synchronize|queues|forkserver|resource_tracker)\.py$")


_NEXT_ITEM = ("__next__", "__iter__", "__getitem__")


def symbols(thread: NativeThread) -> str:
    return "\n".join(frame.symbol for frame in thread.frames)


def is_idle(native: NativeThread) -> bool:
    """Returns whether it is a pool's thread that waits for work, or a library's housekeeping."""
    is_waiting = Signature.IDLE_LOOP.is_in(symbols(native)) or _IDLE_IN_SYSTEM_LIBRARY.search(symbols(native))
    return bool(is_waiting) and not native.main and not is_executing(native)


def is_idle_in_python(thread: PythonThread) -> bool:
    """Returns whether it is a library's thread that sleeps in one of Python's own waits."""
    is_librarys = not thread.main and not any(is_users(frame.file) for frame in thread.frames)
    return is_librarys and bool(thread.frames) and bool(_PYTHON_WAIT.search(thread.frames[-1].file))


def awaits_work(child: Child) -> bool:
    """Returns whether it is a pool's or loader's worker that has nothing to do, or one of multiprocessing's servers."""
    files = [frame.file for frame in child.frames if not frame.file.endswith("/selectors.py")]
    return bool(files) and bool(_WORK_QUEUE.search(files[-1])) and not child.is_stopped


def is_executing(native: NativeThread) -> bool:
    return Signature.RUNNING_OP.is_in(symbols(native))


def _python_frames(evidence: Evidence) -> list[PythonFrame]:
    return [frame for thread in evidence.python for frame in thread.frames]


def executes_an_op(evidence: Evidence) -> bool:
    """Returns whether a thread runs an op. A rank that only waits inside a compiled step has none."""
    if evidence.native:
        return any(map(is_executing, evidence.native))
    return any(Signature.PYTHON_OP_FILE.is_in(frame.file) for frame in _python_frames(evidence))


def is_in_transfer(evidence: Evidence) -> bool:
    return any(Signature.TRANSFER.is_in(symbols(thread)) for thread in evidence.native)


def is_in_gpu_call(evidence: Evidence) -> bool:
    return any(Signature.GPU_CALL.is_in(symbols(thread)) for thread in evidence.native)


def calls_driver_from_network_library(evidence: Evidence) -> bool:
    for thread in evidence.native:
        libraries = [frame.library for frame in thread.frames]
        # Only the way in counts. Once inside, libraries run each other's copies of inline functions.
        callers = list(itertools.takewhile(lambda library: not Signature.GPU_LIBRARY.is_in(library), libraries))
        if callers != libraries and any(map(Signature.NETWORK_LIBRARY.is_in, callers)):
            return True
    return False


def waits_for_own_kernel(evidence: Evidence) -> bool:
    """Returns whether an op that computes waits for its stream. A wait for the whole GPU includes collectives."""
    in_ops = [symbols(thread) for thread in evidence.native if is_executing(thread)]
    return any(Signature.STREAM_WAIT.is_in(op) and not Signature.COLLECTIVE_OP.is_in(op) for op in in_ops)


def _is_in_loader(frames: Sequence[PythonFrame]) -> bool:
    """Returns whether they are those of a known loader, or of any iterator that waits for another thread or process."""
    if any(Signature.LOADER_FILE.is_in(frame.file) for frame in frames):
        return True
    is_iterating = any(frame.function in _NEXT_ITEM and not is_ours(frame.file) for frame in frames)
    return is_iterating and bool(_PYTHON_WAIT.search(frames[-1].file))


def waits_for_input(evidence: Evidence) -> bool:
    if _is_in_loader(evidence.main_frames):
        return True
    if evidence.native:
        all_symbols = "\n".join(map(symbols, evidence.native))
        return Signature.PIPELINE_WAIT.is_in(all_symbols) or Signature.QUEUE_WAIT.is_in(all_symbols)
    return any(Signature.GENERATOR_FUNCTION.is_in(frame.function) for frame in _python_frames(evidence))


def _main_native_frames(evidence: Evidence) -> list[NativeFrame]:
    return [frame for thread in evidence.native if thread.main for frame in thread.frames]


def waits_for_ranks(evidence: Evidence) -> bool:
    """Returns whether the main thread is in a blocking call that no hook sees."""
    frames = _main_native_frames(evidence)
    # By the library, since a tail call hides the function's name.
    is_in_library = any(Signature.BLOCKING_LIBRARY.is_in(frame.library) for frame in frames)
    return is_in_library and not any(Signature.FILE_CALL.is_in(frame.symbol) for frame in frames)


def is_finalizing(evidence: Evidence) -> bool:
    return any(Signature.FINALIZE_CALL.is_in(frame.symbol) for frame in _main_native_frames(evidence))
