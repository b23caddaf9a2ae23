"""The report's `where` line. It begins with the user's line that hangs, and ends with how far training is."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from hvdsafe.diagnosis import stacks
from hvdsafe.diagnosis.roles import describe, how_far, may_wait_for_gpu
from hvdsafe.model.evidence import NO_EVIDENCE, Blocker, Child, Evidence, NativeThread, PythonFrame
from hvdsafe.model.frames import file_and_line, is_ours, is_users, short_path
from hvdsafe.model.state import Doing, Phase, RankState
from hvdsafe.util.text import shorten, step_duration

_FRAMEWORK_PATH = re.compile(r"/(tensorflow(_core|_estimator)?|(tf_)?keras|torch|horovod)/")
_PYTHON_PATH = re.compile(r"/lib/python3[.\d]*t?/(?!\w+-packages)|^<")
_OP = re.compile(r"(\w+?)(?:Op)?(?:<.*)?::(?:Do)?Compute\(")
_NOT_AN_OP = ("Device", "OpKernel", "PyFunc")  # what runs an op, its base class, or the call of the user's Python
_GPU_CALL = re.compile(r"(cu|cuda|nccl)[A-Z]\w+")
_LONGEST_KERNEL = 200


def where(state: RankState, evidence: Mapping[int, Evidence]) -> str:
    found = evidence.get(state.rank, NO_EVIDENCE)
    if found.own_thread is not None:
        ours = [frame for frame in found.own_thread.frames if is_ours(frame.file)]
        parts = ["in hvdsafe's own thread, which holds the GIL", _line(ours[-1] if ours else None)]
    elif found.traceback:
        parts = [_line(_telling_frame(found.traceback)), _kernels(found)]
    else:
        child, blocker = hung_child(found), main_blocker(state, found)
        frame = _telling_frame(child.frames if child else _function_run_by_an_op(found) or found.main_frames)
        is_in_python = child is not None or state.work.doing is Doing.PYTHON
        parts = [
            _line(frame),
            f"in child process {child.pid}" if child else "",
            _library_function(child.frames if child else found.main_frames, frame) if is_in_python else "",
            _kernels(found),
            *_native_parts(found),
            f"waiting for {blocker.target}" if blocker else _other_child(found, child),
            _surrounding_call(state, found, is_only_part=frame is None),
        ]
    return f"{', '.join(filter(None, parts))} ({_progress(state, evidence)})"


def own_line(found: Evidence) -> str:
    """Returns the line that the main thread is at or has raised at. Empty if there is no stack."""
    return _line(_telling_frame(found.traceback or found.main_frames))


def stopped_child(found: Evidence) -> Child | None:
    return next((child for child in found.children if child.is_stopped), None)


def hung_child(found: Evidence) -> Child | None:
    """Returns one that is in the user's code, and does not just wait for its next task."""
    working = [child for child in found.children if not stacks.awaits_work(child) and not stopped_child(found)]
    return next((child for child in working if any(is_users(frame.file) for frame in child.frames)), None)


def main_blocker(state: RankState, found: Evidence) -> Blocker | None:
    """Returns what the end of the chain of waits is blocked on."""
    child = hung_child(found)
    if child is not None:
        return child.blocker
    if stopped_child(found):
        return None
    in_framework = state.work.doing in (Doing.CALL, Doing.INPUT)
    own = [blocker for blocker in found.blockers if blocker.is_awaited or in_framework]
    files = [child.blocker for child in found.children if child.blocker and child.blocker.is_file]
    return max([*files, *own], key=lambda blocker: blocker.is_file, default=None)


def _other_child(found: Evidence, hung: Child | None) -> str:
    working = [child for child in found.children if not stacks.awaits_work(child)]
    if not working or hung is not None:
        return ""
    stopped = ", which is stopped" if working[0].is_stopped else ""
    return f"waiting for child process {working[0].pid} ({working[0].name}){stopped}"


def _library_function(frames: Sequence[PythonFrame], told: PythonFrame | None) -> str:
    """Names the innermost function of an installed library below that frame, which is the one that polls or waits."""
    below = frames[max(index for index, frame in enumerate(frames) if frame == told) + 1 :] if told in frames else ()
    installed = [frame for frame in below if "-packages/" in frame.file and not is_ours(frame.file)]
    if not installed:
        return ""
    return f"inside {installed[-1].function} of {short_path(installed[-1].file)}"


def _line(frame: PythonFrame | None) -> str:
    return f"{file_and_line(frame.file, frame.line)} in {frame.function}" if frame else ""


def _telling_frame(frames: Sequence[PythonFrame]) -> PythonFrame | None:
    """Returns the innermost frame of the user's, or else of a library above the frameworks, such as RETURNN."""

    def is_above_frameworks(file: str) -> bool:
        return not (_FRAMEWORK_PATH.search(file) or _PYTHON_PATH.search(file) or is_ours(file))

    users = [frame for frame in frames if is_users(frame.file)]
    above = [frame for frame in frames if is_above_frameworks(frame.file)]
    return (users or above or frames)[-1] if frames else None


def _function_run_by_an_op(found: Evidence) -> list[PythonFrame]:
    for thread in found.python:
        if not thread.main and any(frame.file.endswith("ops/script_ops.py") for frame in thread.frames):
            return [frame for frame in thread.frames if is_users(frame.file)]
    return []


def _kernels(found: Evidence) -> str:
    return " and ".join(f"kernel {shorten(kernel.name, _LONGEST_KERNEL)}" for kernel in found.kernels[:2])


def _native_parts(found: Evidence) -> list[str]:
    def interest(thread: NativeThread) -> tuple[bool, bool, bool]:
        return bool(_GPU_CALL.search(stacks.symbols(thread))), stacks.is_executing(thread), thread.main

    native = max(found.native, key=interest, default=NativeThread("", False, 0, ()))
    ops = [op for op in _OP.findall(stacks.symbols(native))[-1:] if not op.endswith(_NOT_AN_OP)]
    calls = [frame.symbol for frame in native.frames if _GPU_CALL.fullmatch(frame.symbol)]
    return [*(f"in the op {op}" for op in ops), *(f"waiting in {call}" for call in calls[-1:])]


def _surrounding_call(state: RankState, found: Evidence, is_only_part: bool) -> str:
    is_in_own_code = state.work.doing is Doing.PYTHON and state.phase is Phase.RUNNING and not state.work.section
    is_gpu_wait_untold = may_wait_for_gpu(state) and not found.native
    if is_in_own_code and not (is_only_part or is_gpu_wait_untold):
        return ""
    place = describe(state)
    if state.work.doing is Doing.CALL:  # its collectives are not what hangs, and would send the reader to the network
        place = place.partition(" with ")[0]
    return f"during {place}" if not is_only_part else f"in {place}"


def position(state: RankState, evidence: Mapping[int, Evidence]) -> str:
    """Returns how far the rank is, or how far another is if only that one could read the program's count."""
    pace = state.pace
    counted = {rank: found.position for rank, found in evidence.items() if found.position}
    if pace.position or state.rank in counted:
        return pace.position or counted[state.rank]
    return f"rank {min(counted)} is at {counted[min(counted)]}" if counted and pace.counts_calls else how_far(state)


def _progress(state: RankState, evidence: Mapping[int, Evidence]) -> str:
    pace, parts = state.pace, [position(state, evidence)]
    if pace.step_time and (pace.position or not pace.counts_calls):
        parts.append(f"steps take {step_duration(pace.step_time)}")
    return "; ".join(filter(None, [*parts, pace.other_notes]))
