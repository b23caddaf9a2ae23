"""Tells a wait that spins from a computation. Waits are a short list and computations are not, so this lists waits."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hvdsafe.model.evidence import ContextState, TracedThread
from hvdsafe.model.workers import Examination, Kind, Scene, Worker

_GPU_LIBRARY = re.compile(r"libcuda(rt)?[.-]")
_GPU_CALL = re.compile(r"cu(da)?\w+(Synchronize|Query)")
_NETWORK_LIBRARY = re.compile(r"lib(nccl|mpi|open-pal|open-rte|pmix|uc[pts]|fabric|psm2?|ibverbs|mlx5|gloo)\b|mca_")
_NETWORK_CALL = re.compile(r"p?nccl[A-Z]|P?MPI_(?!File_)|gloo::|horovod::common::")
_SYSTEM_LIBRARY = re.compile(r"lib(c|pthread|rt)[.-]|\[vdso|linux-vdso")
_LOCK = re.compile(r"(_*pthread|nsync\w*)_spin|\bSpinLock(::Slow|Delay|Wait)|sched_yield")
_POLL = re.compile(r"_*(GI_)?_*(p?poll|epoll_p?wait|p?select|(clock_)?nanosleep|usleep)\b")
_TAKES_INPUT = re.compile(r"IteratorGetNext\w*Op|IteratorResource::GetNext")


def not_waiting(spinning: Sequence[Worker], scene: Scene) -> list[Worker]:
    """Those of the threads that use the CPU that may be computing."""
    examination = scene.examination
    if examination is None:
        return list(spinning)
    if has_gpu_trouble(examination):
        return []
    return [worker for worker in spinning if not _waits(worker, examination)]


def has_gpu_trouble(examination: Examination) -> bool:
    troubles = (ContextState.PENDING, ContextState.BLOCKED, ContextState.FAULT)
    return any(found.state in troubles for found in examination.contexts)


def _waits(worker: Worker, examination: Examination) -> bool:
    if not examination.stacks:
        return worker.waits_for_ranks
    gpu_gets_on = bool(examination.contexts) and all(found.state is ContextState.IDLE for found in examination.contexts)
    own = [thread for threads in examination.stacks for thread in threads if thread.id == worker.id]
    return len(own) == len(examination.stacks) and all(_is_in_wait(thread, worker, gpu_gets_on) for thread in own)


def _is_in_wait(thread: TracedThread, worker: Worker, gpu_gets_on: bool) -> bool:
    symbols = [frame.symbol for frame in thread.native]
    # The innermost frame decides, since CUDA's compiler and MPI's file I/O run beneath these libraries too.
    libraries = [frame.library for frame in thread.native if not _SYSTEM_LIBRARY.match(frame.library)]
    library = libraries[-1] if libraries else ""
    if _GPU_LIBRARY.match(library) or any(map(_GPU_CALL.match, symbols)):
        return not gpu_gets_on
    if any("MPI_File_" in symbol for symbol in symbols):
        return False
    if _NETWORK_LIBRARY.match(library) or any(map(_NETWORK_CALL.match, symbols)):
        return True
    innermost = symbols[-3:]
    return any(map(_LOCK.search, innermost)) or (worker.kind is Kind.NATIVE and any(map(_POLL.match, innermost)))


def is_endless_input(computing: Sequence[Worker], scene: Scene) -> bool:
    """They are a pipeline of the framework's that runs, and neither yields nor keeps anything."""
    examination = scene.examination
    runs_python = any(worker.kind is Kind.PYTHON and not worker.is_training for worker in computing)
    if examination is None or runs_python or not scene.in_framework:
        return False
    if examination.stacks:
        return all(map(_waits_for_a_pipeline, examination.stacks))
    # TensorFlow optimises a new graph on the thread that calls it.
    is_optimising = scene.is_first_run and any(worker.is_training for worker in computing)
    return scene.reads_input and not is_optimising


def _waits_for_a_pipeline(threads: Sequence[TracedThread]) -> bool:
    symbols = "\n".join(frame.symbol for thread in threads for frame in thread.native)
    # A shuffle buffer can fill memory that the last one left, with its log turned off.
    keeps_all = "ShuffleDataset" in symbols and "FilterDataset" not in symbols
    return bool(_TAKES_INPUT.search(symbols)) and not keeps_all
