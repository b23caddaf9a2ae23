"""What counts of all that a thread or child did. No measure here changes much with the load on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hvdsafe.diagnosis.ties import Tie
from hvdsafe.model.state import Life
from hvdsafe.model.workers import Counters, Kind, Scene, Sleep, Use, Worker

_TRICKLE = Use(cpu=0.05, bytes=4000.0)  # a second
_BURST = Use(cpu=0.3, bytes=32_000.0)  # a tracker uses this much at once
_HABIT_MARGIN = 4.0
_HABIT_BURST_SECONDS = 30.0
_HEAVY_BYTES = 1e6  # a second
_PAGE = 4000
_READ_AHEAD = 128_000
_LINE = 1000  # bytes; smaller writes are prints, unless they bring storage more than a trickle
_MEMORY_TRICKLE = 64_000.0  # a second
_MEMORY_STEP = 128_000.0
# Shares of the time in which a thread ran or was ready to.
_SATURATED = 0.5
_NEVER_RESTS = 0.85
# CPU seconds from one sleep to the next.
_POLL = 50e-6
_STINT = 1e-3
_WAKEUPS_IN_A_HANDLER = 10  # it waits for the GIL after each of its calls


class Effort(NamedTuple):
    worker: Worker
    tie: Tie
    computes: bool
    moved: dict[Life, float]  # bytes, by the way that they took
    moves_data: bool  # they are more than a trickle, and more than its habit
    printed: float
    acts_by_itself: bool
    kept: float  # bytes of memory
    excess: Use


def weigh(tied: Sequence[tuple[Worker, Tie]], scene: Scene) -> list[Effort]:
    computing = {worker.id for worker, tie in tied if _computes(worker, tie, scene)} | _sharing_the_gil(tied, scene)
    pool = [worker for worker, _ in tied if _is_in_pool(worker, scene) and worker.id in computing]
    pool_is_saturated = sum(worker.done.runnable for worker in pool) >= _SATURATED * scene.seconds
    efforts = []
    for worker, tie in tied:
        computes = worker.id in computing
        moved = _moved(worker, tie, scene, in_busy_pipeline=pool_is_saturated and _is_in_pool(worker, scene))
        excess = _excess(worker, tie, scene, sum(moved.values()))
        moves_data = bool(moved) and (excess.bytes > _burst(worker, tie).bytes or _is_heavy(worker, moved, scene))
        if not moves_data and Life.WRITING in moved and _writes_lines(worker.done):
            moved[Life.PRINTING] = moved.pop(Life.WRITING)  # prints reach storage too, where the log is a file
        kept = _kept(worker, scene) if computes or tie is Tie.AWAITED else 0.0
        # An excess that has counted once is used up, so that it cannot make a later trickle count.
        excess = Use(0.0 if computes else excess.cpu, 0.0 if moves_data else excess.bytes)
        printed, acts_by_itself = _printed(worker, scene), _acts_by_itself(worker, scene)
        efforts.append(Effort(worker, tie, computes, moved, moves_data, printed, acts_by_itself, kept, excess))
    return efforts


def _sharing_the_gil(tied: Sequence[tuple[Worker, Tie]], scene: Scene) -> set[int]:
    """The awaited ones of many Python threads that compute by turns. Each gets little, and sleeps in between."""
    moving = [(worker, tie) for worker, tie in tied if worker.ran_python and not worker.is_training]
    if sum(worker.done.runnable for worker, _ in moving) < _SATURATED * scene.seconds:
        return set()
    return {worker.id for worker, tie in moving if tie is Tie.AWAITED}


def _is_in_pool(worker: Worker, scene: Scene) -> bool:
    return scene.in_framework and (worker.kind is Kind.NATIVE or worker.is_training)


def _habit(worker: Worker, tie: Tie) -> Use:
    return worker.habit if tie is Tie.BACKGROUND else Use()


def _burst(worker: Worker, tie: Tie) -> Use:
    return Use(*(max(least, _HABIT_BURST_SECONDS * usual) for least, usual in zip(_BURST, _habit(worker, tie))))


def _excess(worker: Worker, tie: Tie, scene: Scene, moved: float) -> Use:
    """A leaky bucket: what comes in short bursts drains away, and what keeps coming fills it."""
    drained = [max(least, _HABIT_MARGIN * usual) * scene.seconds for least, usual in zip(_TRICKLE, _habit(worker, tie))]
    used = Use(worker.done.cpu, moved)
    return Use(*(max(level + added - gone, 0.0) for level, added, gone in zip(worker.excess, used, drained)))


def _computes(worker: Worker, tie: Tie, scene: Scene) -> bool:
    if not _uses_the_cpu(worker.done, scene.seconds):
        return False
    if worker.kind is Kind.NATIVE and _spins_on_system_calls(worker.done_in_stall):
        return False
    if tie is not Tie.BACKGROUND or _excess(worker, tie, scene, 0.0).cpu > _burst(worker, tie).cpu:
        return True
    if worker.kind is Kind.NATIVE:  # the pools of frameworks and of BLAS work while the job steps, too
        return not scene.trail.ends_in_python
    return worker.done.runnable >= _NEVER_RESTS * scene.seconds


def _uses_the_cpu(done: Counters, seconds: float) -> bool:
    """On a loaded host a computation gets little of the CPU, but it still wants it nearly all the time."""
    wants_it = done.runnable >= _SATURATED * seconds
    if done.cpu < _TRICKLE.cpu * seconds:
        return wants_it and done.cpu >= _STINT * done.wakeups
    return wants_it or done.cpu >= _POLL * done.wakeups


def _spins_on_system_calls(done: Counters) -> bool:
    """Such as sched_yield and poll, as NCCL's proxy thread does."""
    return done.system_ticks > done.user_ticks and not done.page_faults and done.cpu >= _STINT * done.wakeups


def _moved(worker: Worker, tie: Tie, scene: Scene, in_busy_pipeline: bool) -> dict[Life, float]:
    done = worker.done
    moved = {Life.WRITING: done.written if _writes_data(done) else 0.0}
    if _may_use_sockets(worker, tie, scene):
        moved.update({Life.SENDING: done.sent, Life.RECEIVING: done.received})
    is_saturated = done.runnable >= _SATURATED * scene.seconds and _uses_the_cpu(done, scene.seconds)
    if in_busy_pipeline:  # what it reads counts only once it yields or keeps it
        moved.pop(Life.RECEIVING, None)
    elif is_saturated:  # it may be going over the same cached files again and again
        moved[Life.READING] = done.storage_read
    else:
        moved[Life.READING] = max(done.read, done.storage_read)
    return {life: count for life, count in moved.items() if count}


def _writes_data(done: Counters) -> bool:
    return done.storage_written > 0 or not _writes_lines(done)


def _writes_lines(done: Counters) -> bool:
    return done.written < _LINE * done.write_calls


def _may_use_sockets(worker: Worker, tie: Tie, scene: Scene) -> bool:
    """The kernel counts by the socket, and does not say which thread uses it."""
    if worker.kind is Kind.CHILD:
        return True
    done = worker.done
    signals = scene.signals if worker.is_training else 0
    is_at_work = worker.sleep in (Sleep.SOCKET, Sleep.POLL) or done.wakeups > signals
    if tie is not Tie.BACKGROUND:
        return is_at_work
    has_woken_up = done.cpu > _HABIT_MARGIN * worker.habit.cpu * scene.seconds
    is_heavy = done.sent + done.received >= _HEAVY_BYTES * scene.seconds
    return is_at_work and (is_heavy or (has_woken_up and worker.sleep in (Sleep.SOCKET, Sleep.POLL)))


def _is_heavy(worker: Worker, moved: dict[Life, float], scene: Scene) -> bool:
    """No logger, sampler or service reads mostly from the disk itself, or moves whole pages at such a rate."""
    done, total = worker.done, sum(moved.values())
    if done.storage_read >= max(_READ_AHEAD, done.read / 2) and Life.READING in moved:
        return True
    moves_pages = total >= _PAGE * (done.read_calls + done.write_calls)
    return moves_pages and total >= _HEAVY_BYTES * scene.seconds and worker.kind is not Kind.NATIVE


def _acts_by_itself(worker: Worker, scene: Scene) -> bool:
    """A signal handler runs on the main thread, and does not end the wait that it interrupts."""
    done, signals = worker.done, scene.signals if worker.is_training else 0
    if not signals:
        return worker.kind is Kind.CHILD or done.wakeups > 0 or done.runnable > 0
    if worker.sleep in (Sleep.LOCK, Sleep.UNKNOWN):  # it may be in the middle of the handler
        return done.wakeups > _WAKEUPS_IN_A_HANDLER * signals
    # A handler makes the same calls each time.
    return bool(done.read_calls % signals or done.write_calls % signals or done.wakeups >= 2 * signals)


def _printed(worker: Worker, scene: Scene) -> float:
    """Python writes one byte for each signal."""
    done = worker.done
    return max(done.written - done.write_calls, 0) if scene.signals and worker.is_training else done.written


def _kept(worker: Worker, scene: Scene) -> float:
    done = worker.done
    return (
        done.memory if done.page_faults and done.memory >= max(_MEMORY_STEP, _MEMORY_TRICKLE * scene.seconds) else 0.0
    )
