"""Tells a wait that spins from a computation. Waits are a short list and computations are not, so this lists waits."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hvdsafe.model.evidence import ContextState, TracedThread
from hvdsafe.model.samples import Examination, Kind, Sample, Worker
from hvdsafe.model.signatures import Signature

_SYSTEM_LIBRARY = re.compile(r"lib(c|pthread|rt)[.-]|\[vdso|linux-vdso")
_LOCK = re.compile(r"pthread_spin|sched_yield")
_POLL = re.compile(r"_*(GI_)?_*(p?poll|epoll_p?wait|p?select|(clock_)?nanosleep|usleep)\b")


def not_waiting(spinning: Sequence[Worker], examination: Examination) -> list[Worker]:
    """Returns those of the threads that use the CPU that may be computing."""
    return [] if has_gpu_trouble(examination) else [worker for worker in spinning if not _waits(worker, examination)]


def has_gpu_trouble(examination: Examination) -> bool:
    troubles = (ContextState.PENDING, ContextState.BLOCKED, ContextState.FAULT)
    return any(found.state in troubles for found in examination.contexts)


def _waits(worker: Worker, examination: Examination) -> bool:
    if not examination.stacks:
        return worker.python.waits_for_ranks
    gpu_gets_on = bool(examination.contexts) and all(found.state is ContextState.IDLE for found in examination.contexts)
    own = [thread for threads in examination.stacks for thread in threads if thread.id == worker.id]
    return len(own) == len(examination.stacks) and all(_is_in_wait(thread, worker, gpu_gets_on) for thread in own)


def _is_in_wait(thread: TracedThread, worker: Worker, gpu_gets_on: bool) -> bool:
    symbols = [frame.symbol for frame in thread.native]
    # The innermost frame decides, since CUDA's compiler and MPI's file I/O run beneath these libraries too.
    libraries = [frame.library for frame in thread.native if not _SYSTEM_LIBRARY.match(frame.library)]
    library = libraries[-1] if libraries else ""
    if Signature.GPU_LIBRARY.is_in(library) or any(map(Signature.GPU_WAIT.is_in, symbols)):
        return not gpu_gets_on
    if any(map(Signature.FILE_CALL.is_in, symbols)):
        return False
    if Signature.NETWORK_LIBRARY.is_in(library) or any(map(Signature.NETWORK_CALL.is_in, symbols)):
        return True
    innermost = symbols[-3:]
    is_lock = any(_LOCK.search(symbol) or Signature.SPIN_LOCK.is_in(symbol) for symbol in innermost)
    return is_lock or (worker.kind is Kind.NATIVE and any(map(_POLL.match, innermost)))


def is_endless_input(computing: Sequence[Worker], sample: Sample, examination: Examination) -> bool:
    """Returns whether they are a framework's pipeline that runs, and neither yields nor keeps anything."""
    runs_python = any(worker.kind is Kind.PYTHON and not worker.is_training for worker in computing)
    if runs_python or not sample.in_framework:
        return False
    if examination.stacks:
        return all(map(_waits_for_a_pipeline, examination.stacks))
    # TensorFlow optimises a new graph on the thread that calls it.
    is_optimising = sample.is_first_run and any(worker.is_training for worker in computing)
    return sample.reads_input and not is_optimising


def _waits_for_a_pipeline(threads: Sequence[TracedThread]) -> bool:
    symbols = "\n".join(frame.symbol for thread in threads for frame in thread.native)
    # A shuffle buffer can fill memory that the last one left, with its log turned off.
    keeps_all = Signature.SHUFFLE_STAGE.is_in(symbols) and not Signature.FILTER_STAGE.is_in(symbols)
    return Signature.PIPELINE_WAIT.is_in(symbols) and not keeps_all
