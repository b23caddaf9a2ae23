"""Measures what counts of all that one thread or process did. No measure here changes much with the load on the host.

tests/unit/test_replay.py shows that each constant decides some case.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import NamedTuple

from hvdsafe.model.samples import Counters, Kind, Sample, Sleep, Use, Worker
from hvdsafe.model.signatures import Signature

# An idle wandb-core stays far below this trickle, but moves up to 15 KB at once.
TRICKLE_CPU = 0.05  # of a core
TRICKLE_BYTES = 4000.0  # a second
BURST_SECONDS = 8.0  # of its allowance, which a worker may use at once
USUAL_FACTOR = 4.0  # arbitrary
HEAVY_BYTES = 1e6  # a second; arbitrary
BLOCK = 2000  # bytes in a call; a line of a log has fewer, and so has the average read of /proc
GROWTH = 100_000  # bytes of memory a second; arbitrary
# Shares of the time in which a thread ran or was ready to. On a loaded host, a sampler can pass the first.
SATURATED = 0.5
NEVER_RESTS = 0.85
# CPU seconds from one sleep to the next. A bare poll takes less than the first, and a time slice more than the second.
POLL_CPU = 50e-6
SLICE_CPU = 1e-3


class Relevance(enum.IntEnum):
    AWAITED = enum.auto()  # all that it does counts
    POSSIBLE = enum.auto()  # more than a trickle counts
    BACKGROUND = enum.auto()  # only hard work counts, or far more than it did while the job was stepping


class Measurement(NamedTuple):
    worker: Worker
    relevance: Relevance
    computes: bool
    moved: dict[str, float]  # bytes, by what it is doing with them
    moves_data: bool  # they are more than its allowance
    memory_growth: float
    excess: Use  # what it has lately used beyond its allowance


def measure(sample: Sample, excess: Mapping[int, Use]) -> list[Measurement]:
    """`excess` is that of each worker at the last sample."""
    written = sum(worker.done.written for worker in sample.workers if _is_thread(worker))
    workers = [_with_own_growth(worker, written) for worker in sample.workers if not _is_service(worker)]
    relevance = {worker.id: _relevance(worker, sample) for worker in workers}
    # Samplers start short-lived helpers, such as nvidia-smi.
    workers = [worker for worker in workers if relevance[worker.id] is Relevance.AWAITED or not worker.is_newborn]
    # Many Python threads compute by turns. Each gets little, and sleeps in between.
    taking_turns = [worker for worker in workers if worker.python.has_moved and not worker.is_training]
    sharing_the_gil = taking_turns if _want_a_core(taking_turns, sample) else []
    pool = [worker for worker in workers if _is_in_pool(worker, sample) and _computes(worker, sample)]
    busy_pool = _want_a_core(pool, sample)
    found = []
    for worker in workers:
        own = relevance[worker.id]
        moved = _moved(worker, own, sample, in_busy_pipeline=busy_pool and _is_in_pool(worker, sample))
        used = Use(worker.done.cpu, sum(moved.values()))
        level, is_over = _fill_bucket(excess.get(worker.id, Use()), used, _allowance(worker, own), sample.seconds)
        computes = _computes(worker, sample) and (is_over.cpu or _is_worth_its_cpu(worker, own, sample))
        computes = computes or (own is Relevance.AWAITED and worker in sharing_the_gil)
        moves_data = bool(moved and is_over.bytes)
        grows = worker.done.page_faults and worker.done.memory >= GROWTH * max(sample.seconds, 1)
        memory_growth = worker.done.memory if grows and (computes or own is Relevance.AWAITED) else 0.0
        # An excess that has counted once is used up, so that it cannot make a later trickle count.
        level = Use(0.0 if computes else level.cpu, 0.0 if moves_data else level.bytes)
        found.append(Measurement(worker, own, bool(computes), moved, moves_data, memory_growth, level))
    return found


def acts_by_itself(worker: Worker, sample: Sample) -> bool:
    """Returns whether it has run, other than in a signal handler. Those run on the main thread, inside its wait."""
    has_run = worker.done.wakeups > 0 or worker.done.runnable > 0
    if not (worker.is_training and sample.was_interrupted):
        return has_run or worker.kind is Kind.CHILD
    may_poll = worker.sleep in (Sleep.TIMER, Sleep.POLL, Sleep.UNKNOWN)
    return has_run and may_poll and worker.python.is_in_loop


def reads_blocks(done: Counters) -> bool:
    return done.read >= BLOCK * done.read_calls > 0


def writes_blocks(done: Counters) -> bool:
    return done.written >= BLOCK * done.write_calls > 0 and _data_written(done) >= done.written / 2


# Whose work counts.


def _is_service(worker: Worker) -> bool:
    return worker.kind is Kind.NATIVE and Signature.SERVICE_THREAD.is_in(worker.name)


def _relevance(worker: Worker, sample: Sample) -> Relevance:
    ids, awaited = {worker.id, *worker.family}, sample.awaited
    if worker.is_training or ids.intersection(awaited.ids):
        return Relevance.AWAITED
    if worker.is_new and not awaited.is_python_wait and _is_polled_for(worker, sample):
        return Relevance.AWAITED
    if ids.intersection(awaited.possible) or _handles_data(worker, sample):
        return Relevance.POSSIBLE
    # Where the wait is known and does not lead here, a new thread that nobody joins is one more tracker.
    is_aside = awaited.is_python_wait and (worker.kind is Kind.NATIVE or worker.python.is_daemon)
    return Relevance.POSSIBLE if worker.is_new and not is_aside else Relevance.BACKGROUND


def _is_polled_for(new: Worker, sample: Sample) -> bool:
    # A thread that polls, or waits for a child or a pipe, does not say for which. It is one that it has started.
    awaited = [worker for worker in sample.workers if worker.is_training or worker.id in sample.awaited.ids]
    if new.kind is Kind.CHILD:
        starters = [worker for worker in awaited if worker.id == new.started_by]
        return any(worker.sleep is Sleep.CHILD or acts_by_itself(worker, sample) for worker in starters)
    return new.kind is Kind.PYTHON and any(acts_by_itself(worker, sample) for worker in awaited if worker.is_training)


def _handles_data(worker: Worker, sample: Sample) -> bool:
    """Returns whether it moves bytes as a loader or a saver does, and no tracker, however steadily."""
    done = worker.done
    if done.storage_read > done.read / 2:
        return True
    moves_blocks = reads_blocks(done) or writes_blocks(done)
    # An old tracker may read blocks too, as one that watches memory does in /proc/PID/smaps.
    is_in_pool = sample.in_framework and worker.kind is Kind.NATIVE
    if is_in_pool or (worker.is_new and sample.awaited.is_python_wait):
        may_transfer = sample.reads_input if is_in_pool else worker.sleep is Sleep.SOCKET
        if moves_blocks or (may_transfer and done.sent + done.received > 0):
            return True
    in_blocks = done.sent + done.received + (done.read + done.written if moves_blocks else 0)
    return in_blocks >= HEAVY_BYTES * sample.seconds and worker.kind is not Kind.NATIVE


def _allowance(worker: Worker, relevance: Relevance) -> Use:
    """Returns how much a second proves nothing."""
    usual = worker.usual if relevance is Relevance.BACKGROUND else Use()
    return Use(max(TRICKLE_CPU, USUAL_FACTOR * usual.cpu), max(TRICKLE_BYTES, USUAL_FACTOR * usual.bytes))


def _fill_bucket(level: Use, used: Use, allowance: Use, seconds: float) -> tuple[Use, Use]:
    """Returns the new level, and by how much it overflows. Short bursts drain away, and what keeps coming fills it."""
    level = Use(*(max(held + added - drain * seconds, 0.0) for held, added, drain in zip(level, used, allowance)))
    return level, Use(*(max(held - drain * BURST_SECONDS, 0.0) for held, drain in zip(level, allowance)))


# The CPU.


def _want_a_core(workers: list[Worker], sample: Sample) -> bool:
    return sum(worker.done.runnable for worker in workers) >= SATURATED * sample.seconds


def _is_in_pool(worker: Worker, sample: Sample) -> bool:
    return sample.in_framework and (worker.kind is Kind.NATIVE or worker.is_training)


def _computes(worker: Worker, sample: Sample) -> bool:
    done, total = worker.done, worker.done_in_stall
    # Such as on sched_yield and poll, as NCCL's proxy thread does.
    spins_in_kernel = total.system_ticks > total.user_ticks and not total.page_faults
    if worker.kind is Kind.NATIVE and spins_in_kernel and total.cpu >= SLICE_CPU * total.wakeups:
        return False
    # On a loaded host a computation gets little of the CPU, but it still wants it nearly all the time.
    if done.cpu < TRICKLE_CPU * sample.seconds:
        return _want_a_core([worker], sample) and done.cpu >= SLICE_CPU * done.wakeups
    return _want_a_core([worker], sample) or done.cpu >= POLL_CPU * done.wakeups


def _is_worth_its_cpu(worker: Worker, relevance: Relevance, sample: Sample) -> bool:
    if relevance is not Relevance.BACKGROUND or worker.is_peer:
        return True
    if worker.kind is Kind.NATIVE:  # the pools of frameworks and of BLAS work while the job steps, too
        return not sample.awaited.is_python_wait
    return worker.done.runnable >= NEVER_RESTS * sample.seconds


# Bytes.


def _moved(worker: Worker, relevance: Relevance, sample: Sample, in_busy_pipeline: bool) -> dict[str, float]:
    done = worker.done
    moved = {"writing": _data_written(done)}
    if _may_use_sockets(worker, relevance, sample):
        moved.update(sending=done.sent, receiving=done.received)
    if in_busy_pipeline:  # what it reads counts only once it yields or keeps it
        moved.pop("receiving", None)
    elif _want_a_core([worker], sample) and _computes(worker, sample):  # it may reread the same cached files for ever
        moved["reading"] = done.storage_read
    else:
        moved["reading"] = max(done.read, done.storage_read)
    if relevance is Relevance.BACKGROUND and worker.is_new:
        # It has no usual rate from a time of progress. One that used files as a loader does would not be background.
        moved["reading"] = moved["writing"] = 0
    return {doing: count for doing, count in moved.items() if count}


def _is_thread(worker: Worker) -> bool:
    return worker.kind in (Kind.PYTHON, Kind.NATIVE)


def _with_own_growth(worker: Worker, written_by_all: float) -> Worker:
    """Leaves a thread only that growth of the rank's files which the other threads' writes do not explain."""
    done = worker.done
    if not done.file_growth or not _is_thread(worker):
        return worker
    by_others = max(written_by_all - done.written - done.log_growth, 0)
    return worker._replace(done=done._replace(file_growth=max(done.file_growth - by_others, 0)))


def _data_written(done: Counters) -> float:
    """Returns the bytes that went to files other than logs."""
    # Storage is counted in whole pages, so a log can seem to take up to twice its bytes. Some file systems count none.
    return min(done.written, max(done.storage_written - 2 * done.log_growth, done.file_growth))


def _may_use_sockets(worker: Worker, relevance: Relevance, sample: Sample) -> bool:
    # The kernel counts by the socket, and does not say which thread uses it.
    if not _is_thread(worker):
        return True
    sleeps_on_one = worker.sleep in (Sleep.SOCKET, Sleep.POLL)
    if relevance is not Relevance.BACKGROUND:
        return sleeps_on_one or acts_by_itself(worker, sample)
    return sleeps_on_one and worker.done.cpu > USUAL_FACTOR * worker.usual.cpu * sample.seconds
