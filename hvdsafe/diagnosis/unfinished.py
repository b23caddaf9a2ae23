"""Decides whether a rank of a failed job still has work that is worth waiting for, such as a save.

Writing or sending data always is. Other work is where the program has said that it matters: in its exit handlers and
the threads that Python joins, in a section with a timeout, and in the processes that an exiting rank leaves behind.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hvdsafe.diagnosis.certain import died_violently
from hvdsafe.diagnosis.work import BURST_SECONDS, TRICKLE_BYTES, TRICKLE_CPU
from hvdsafe.model.evidence import Unfinished
from hvdsafe.model.samples import Counters, Kind
from hvdsafe.model.state import NEVER, Doing, Phase, RankState
from hvdsafe.util.text import duration

# Both are arbitrary. Every failed job waits for the first, and only one that shows such work may wait for the second.
FIRST_LOOK = 1.0
_LONGEST_PAUSE = 10.0
_BURST = TRICKLE_BYTES * BURST_SECONDS
_LINE = 1000  # bytes; smaller writes are prints


class LateWorker(NamedTuple):
    """A thread or descendant of the rank between two looks."""

    id: int
    kind: Kind
    name: str
    done: Counters = Counters()
    waits_for_disk: bool = False
    waits_for_ranks: bool = False  # in a call of mpi4py
    is_detached: bool = False  # it has left the rank's process group


class UnfinishedWork:
    def __init__(self, now: float, exit_timeout: float) -> None:
        self._began_at = self._looked_at = now
        self._limit, self._pause = exit_timeout, min(_LONGEST_PAUSE, exit_timeout)
        self._worked_at = {False: now, True: now}  # threads, and descendants
        self._wrote_at: dict[int, float] = {}
        self._bytes: dict[int, float] = {}  # since each last counted as writing

    def judge(
        self, now: float, state: RankState, workers: Sequence[LateWorker], open_file: str = ""
    ) -> Unfinished | None:
        """Returns None if there is nothing to wait for, and nothing that the end would cut off.

        `open_file` is one that the rank has begun to write since its last progress, and has not closed.
        """
        in_collective = state.work.collective or state.work.doing is Doing.SHUTDOWN
        is_blocked = not state.dead and in_collective and not state.work.background
        is_blocked |= any(worker.waits_for_ranks for worker in workers if worker.id == state.pid)
        workers = [
            worker for worker in workers if not (worker.waits_for_ranks or (is_blocked and worker.id == state.pid))
        ]
        self._note(now, workers, bool(open_file))
        in_section = state.limit.excused_until > now and not state.dead
        writers = [worker for worker in workers if self._is_writing(now, state, worker)]
        if writers and in_section:
            return Unfinished(f'it is writing in section "{state.work.section}"')
        expected = "" if is_blocked else _expected_work(state, in_section, open_file)
        found = Unfinished(f"{writers[0].name} is writing") if writers else self._other(now, state, workers, expected)
        if found is not None and not found.given_up and now - self._began_at >= self._limit:
            return found._replace(given_up=f"exit_timeout is {duration(self._limit)}")
        is_undecided = (found is None or found.given_up) and now - self._began_at < FIRST_LOOK
        return Unfinished("") if is_undecided else found

    def _is_writing(self, now: float, state: RankState, worker: LateWorker) -> bool:
        # Once Python is done, a thread of the rank has nothing to prepare between two writes.
        is_done = state.phase is Phase.FINALIZING and worker.kind is not Kind.CHILD
        return now - self._wrote_at.get(worker.id, NEVER) < (FIRST_LOOK if is_done else self._pause)

    def _note(self, now: float, workers: Sequence[LateWorker], has_open_file: bool) -> None:
        seconds, self._looked_at = now - self._looked_at, now
        for worker in workers:
            self._bytes[worker.id] = self._bytes.get(worker.id, 0) + _data(worker.done)
            is_flushing = worker.waits_for_disk and (has_open_file or worker.id in self._wrote_at)
            if self._bytes[worker.id] >= _BURST or is_flushing:
                self._bytes[worker.id], self._wrote_at[worker.id] = 0, now
            if _works(worker, seconds):
                self._worked_at[worker.kind is Kind.CHILD] = now

    def _other(self, now: float, state: RankState, workers: Sequence[LateWorker], expected: str) -> Unfinished | None:
        if expected:
            return self._unless_quiet(expected, now - max(self._worked_at.values()))
        if state.phase < Phase.EXITING or died_violently(state):
            return None
        children, quiet = [worker for worker in workers if worker.kind is Kind.CHILD], now - self._worked_at[True]
        detached = [worker for worker in children if worker.is_detached]
        if detached:
            return self._unless_quiet(f"{detached[0].name} is running", quiet)
        has_worked = self._worked_at[True] > self._began_at and quiet < FIRST_LOOK
        return Unfinished(f"{children[0].name} is running") if children and has_worked else None

    def _unless_quiet(self, what: str, quiet: float) -> Unfinished:
        return Unfinished(what, f"that has shown no work for {duration(self._pause)}" if quiet >= self._pause else "")


def _expected_work(state: RankState, in_section: bool, open_file: str) -> str:
    if state.dead or state.stopped:
        return ""
    if state.phase is Phase.EXITING:
        return "its threads and exit handlers are running"
    if in_section:
        return f'it is in section "{state.work.section}"'
    return f"it has not closed {open_file}" if open_file else ""


def _data(done: Counters) -> float:
    """Returns the bytes that are no prints. Those written through a memory map show only in `storage_written`."""
    is_printing = done.written < _LINE * done.write_calls
    return done.sent + (0 if is_printing else max(done.written, done.storage_written))


def _works(worker: LateWorker, seconds: float) -> bool:
    # The CPU time of native threads does not count, since those of NCCL and MPI spin as they wait.
    done = worker.done
    moves_bytes = done.read + done.written + done.sent + done.received > TRICKLE_BYTES * seconds
    computes = worker.kind is not Kind.NATIVE and done.cpu > TRICKLE_CPU * seconds
    return moves_bytes or computes or worker.waits_for_disk
