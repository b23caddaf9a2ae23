"""What stacks say: whose code a frame is, and what a thread waits for."""

from __future__ import annotations

import re

from hvdsafe.model.evidence import Child, Evidence, NativeFrame, NativeThread, PythonThread

# The last two are in reports of version 0.1.
_OUR_PATH = re.compile(
    r"/hvdsafe/((backends|frameworks|cli|gpu|link|rank|record|util|votes)/\w+|keras|savers|__main__"
    r"|adapters/\w+|threads)\.py$"
)
_LIBRARY_PATH = re.compile(
    r"/(site|dist)-packages/(?!hvdsafe/drill/)|/lib/python3[.\d]*/(?!\w+-packages/)|^<|/bin/hvdsafe$"
)
_IDLE = re.compile(
    r"WaitForWork|BackgroundThreadLoop|event_base_loop|UnboundedWorkQueue::PooledThreadFunc.*\n.*(wait|nsync)"
    r"|blas_thread_server|handle_fildes_io|horovod::common::ThreadPool::loop|gomp_.*barrier_wait|gloo::.*Loop::run"
)
_PYTHON_WAIT = re.compile(r"/(threading|selectors|queue|concurrent/futures/thread|multiprocessing/connection)\.py$")
_WORK_QUEUE = re.compile(r"/multiprocessing/(connection|synchronize|queues|forkserver|resource_tracker)\.py$")
_EXECUTING = re.compile(r"ExecutorState.*::Process|Device::Compute\(|Op(Kernel)?\b.*::(Do)?Compute\(")
_READING = re.compile(r"IteratorGetNext\w*Op|IteratorResource::GetNext|QueueDequeue")
_TRANSFERRING = re.compile(r"horovod::common::\w*(Allreduce|Allgather|Broadcast|Alltoall|Reducescatter)\w*::Execute")
_GPU_CALL = re.compile(r"^cu(da)?[A-Z]\w+$", re.MULTILINE)
# Waiting for the whole device or context includes NCCL's work.
_STREAM_WAIT = re.compile(r"^cu(da)?(Event|Stream)Synchronize", re.MULTILINE)


def is_users(file: str) -> bool:
    return not (_LIBRARY_PATH.search(file) or is_ours(file) or "__autograph_generated_file" in file)


def is_ours(file: str) -> bool:
    return bool(_OUR_PATH.search(file))


def symbols(thread: NativeThread) -> str:
    return "\n".join(frame.symbol for frame in thread.frames)


def is_idle(native: NativeThread) -> bool:
    """A pool's thread that waits for work, or a library's housekeeping."""
    return not native.main and not is_executing(native) and bool(_IDLE.search(symbols(native)))


def is_idle_in_python(thread: PythonThread) -> bool:
    """A library's thread that sleeps in one of Python's own waits."""
    is_librarys = not thread.main and not any(is_users(frame.file) for frame in thread.frames)
    return is_librarys and bool(thread.frames) and bool(_PYTHON_WAIT.search(thread.frames[-1].file))


def awaits_work(child: Child) -> bool:
    """A pool's or loader's worker that has nothing to do, or one of multiprocessing's servers."""
    files = [frame.file for frame in child.frames if not frame.file.endswith("/selectors.py")]
    return bool(files) and bool(_WORK_QUEUE.search(files[-1]))


def is_executing(native: NativeThread) -> bool:
    return bool(_EXECUTING.search(symbols(native)))


def _runs_python_in(evidence: Evidence, file: str) -> bool:
    return any(frame.file.endswith(file) for thread in evidence.python for frame in thread.frames)


def executes_an_op(evidence: Evidence) -> bool:
    """A rank that waits for Horovod inside a compiled step has no thread in any op."""
    if evidence.native:
        return any(map(is_executing, evidence.native))
    return _runs_python_in(evidence, "ops/script_ops.py")


def is_in_transfer(evidence: Evidence) -> bool:
    return any(_TRANSFERRING.search(symbols(thread)) for thread in evidence.native)


def is_in_gpu_call(evidence: Evidence) -> bool:
    return any(_GPU_CALL.search(symbols(thread)) for thread in evidence.native)


def waits_for_own_kernel(evidence: Evidence) -> bool:
    """An op that computes waits for its stream. Horovod's ops and threads wait for NCCL's."""
    in_ops = [symbols(thread) for thread in evidence.native if is_executing(thread)]
    return any(_STREAM_WAIT.search(op) and not re.search("(?i)horovod|nccl|collective", op) for op in in_ops)


def waits_for_input(evidence: Evidence) -> bool:
    if evidence.native:
        return any(_READING.search(symbols(thread)) for thread in evidence.native)
    return any(frame.function == "generator_py_func" for thread in evidence.python for frame in thread.frames)


def _main_native_frames(evidence: Evidence) -> list[NativeFrame]:
    return [frame for thread in evidence.native if thread.main for frame in thread.frames]


def waits_in_mpi(evidence: Evidence) -> bool:
    """By the library, since a tail call hides the function's name. File I/O is the rank's own work."""
    frames = _main_native_frames(evidence)
    is_in_mpi = any(frame.library.startswith("libmpi") for frame in frames)
    return is_in_mpi and not any("MPI_File_" in frame.symbol for frame in frames)


def finalizes_mpi(evidence: Evidence) -> bool:
    return any("mpi_finalize" in frame.symbol.lower() for frame in _main_native_frames(evidence))
