"""A deadlock that the collectives themselves prove, and that so needs only `warn_after`.

The proof has three parts, and whatever cannot be shown leaves the job to `timeout`:

- Every rank is blocked in a collective that some member has not begun, or has begun as another one. Different names
  alone prove nothing: ranks may wait for the same slow transfers in different orders.
- No rank is in a section, by which the program declares a wait.
- No rank has another thread that could still begin a collective, or waits with a timeout of its own.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping

from hvdsafe.diagnosis import calls, deadlines
from hvdsafe.diagnosis.roles import Job, Role
from hvdsafe.model.causes import Cause
from hvdsafe.model.evidence import MOST_THREADS, NO_EVIDENCE, Evidence, PythonThread
from hvdsafe.model.frames import is_ours
from hvdsafe.model.signatures import Signature
from hvdsafe.model.state import CallState, Doing, Phase, RankState, Waiting
from hvdsafe.model.verdict import Verdict
from hvdsafe.util.text import duration

_STANDARD_WAIT = re.compile(r"/(threading|queue|selectors|socket|ssl|asyncio/\w+|multiprocessing/connection)\.py$")
# Timers, and the threads that get the results of a pool of processes, are not here: they call the program back.
_BYSTANDER = re.compile(
    r"/(multiprocessing/queues|logging/handlers)\.py$|-packages/(tqdm|wandb|tensorboardX?|sentry_sdk)/"
)


def by_collectives(job: Job) -> Verdict | None:
    """Returns the verdict if all but the ranks' stacks prove a deadlock."""
    quiet = deadlines.quiet_for(job)
    if quiet < job.limits.warn_after or not all(_only_waits(job, state) for state in job.states):
        return None
    if _held_by_counts(job) | _held_by_names(job) | _held_in_votes(job) | _held_on_gpus(job) != set(job.roles):
        return None
    why = f"no progress for {duration(quiet)} (warn_after), and all ranks wait in collectives that cannot match"
    verdict = deadlines.name_culprits(job, why, ignoring=set())
    return verdict if verdict.cause is Cause.MISMATCH else None


def _only_waits(job: Job, state: RankState) -> bool:
    is_waiting = job.roles[state.rank] is Role.WAITING and state.phase is Phase.RUNNING and not state.pace.retrying
    is_free = state.stopped or state.failed or state.work.background or state.limit.has_section
    # The program may catch a timeout of its backend's and go on. Without a limit, the user wants no end at all.
    is_ours_to_end = state.groups.wait_limit >= job.limits.timeout and math.isfinite(job.limits.timeout)
    return is_waiting and not is_free and is_ours_to_end


def _kind(state: RankState) -> str:
    return state.work.name.partition(" ")[0]


def _held_by_counts(job: Job) -> set[int]:
    """Returns the ranks that wait in the last collective of a group, where that is not the same on all members."""
    # With no asynchronous call open, the collective that a rank waits in is the last that it has begun.
    known = [state for state in job.states if not (state.groups.has_open_calls or state.groups.is_queued)]
    fewest: dict[str, int] = {}
    kinds = defaultdict(set)
    for state in known:
        for group, begun, is_awaited in state.groups.counts:
            fewest[group] = min(begun, fewest.get(group, begun))
            if is_awaited:
                kinds[group, begun].add(_kind(state))
    broken = {place for place, found in kinds.items() if len(found) > 1}
    held = set()
    # A backward pass does not say which group it waits for, but its name says in which kind of collective.
    for state in known:
        if state.work.doing is Doing.CALL and state.work.collective and job.waiting(state)[0] is Waiting.BLOCKED:
            places = [(count.group, count.begun) for count in state.groups.counts]
            different = [place for place in places if kinds[place].difference(state.work.name.split())]
            broken.update(different)
            held.update([state.rank] if different else [])
    for state in known:
        awaited = [count for count in state.groups.counts if count.is_awaited]
        if any(begun > fewest[group] or (group, begun) in broken for group, begun, _ in awaited):
            held.add(state.rank)
    return held


def _held_by_names(job: Job) -> set[int]:
    """Returns the ranks that wait for a tensor which the backend says that another rank has not submitted."""
    owed = {name.lower() for names in set(map(job.owed, job.states)) if names for name in names.split(", ")}
    eager = [state for state in job.states if state.work.doing is Doing.COLLECTIVE and job.owed(state) is not None]
    return {state.rank for state in eager if any(_is_name_of(tensor, state) for tensor in owed)}


def _is_name_of(tensor: str, state: RankState) -> bool:
    # Horovod puts the kind before a name, numbers a tensor without one, and drops the names of TensorFlow's eager ops.
    kind, _, name = state.work.name.lower().partition(" ")
    return tensor.endswith((kind, name.strip('"'))) if name else kind in tensor


def _held_in_votes(job: Job) -> set[int]:
    fewest = min(state.pace.votes for state in job.states)
    voting = [state for state in job.states if state.work.doing is Doing.VOTE and not state.work.among]
    return {state.rank for state in voting if state.pace.votes > fewest}


def _held_on_gpus(job: Job) -> set[int]:
    """Returns the ranks whose GPU is in a collective that another member has queued as a different one."""
    # A program that has run ahead of its GPU may queue more at any time, so a missing member proves nothing here.
    held: set[int] = set()
    for by_rank in calls.by_collective(job).values():
        if len({call.signature for call in by_rank.values() if call.number}) > 1:
            held.update(rank for rank, call in by_rank.items() if call.state is CallState.RUNNING)
    return held


def has_no_way_out(job: Job, evidence: Mapping[int, Evidence]) -> bool:
    """Returns whether each rank's stacks show that no other thread could call a collective, and no wait time out."""
    stacks = [(state, evidence.get(state.rank, NO_EVIDENCE)) for state in job.states]
    if any(_may_time_out(state, found) for state, found in stacks):
        return False
    return all(map(_has_one_actor, {found.python for _, found in stacks}))


def _may_time_out(state: RankState, found: Evidence) -> bool:
    # A program that waits for a handle itself may have given that wait a timeout, which no hook sees.
    waits_on_the_host = any(count.is_awaited for count in state.groups.counts) and not state.groups.is_queued
    callers = [frame.file for frame in found.main_frames if not is_ours(frame.file)]
    return waits_on_the_host and not any(map(Signature.UNTIMED_WAIT_FILE.is_in, callers[-1:]))


def _has_one_actor(threads: tuple[PythonThread, ...]) -> bool:
    return len(threads) < MOST_THREADS and sum(thread.count for thread in threads if not _is_bystander(thread)) == 1


def _is_bystander(thread: PythonThread) -> bool:
    files = [frame.file for frame in thread.frames if not _STANDARD_WAIT.search(frame.file)]
    is_known = all(_BYSTANDER.search(file) or Signature.BYSTANDER_FILE.is_in(file) for file in files)
    last = thread.frames[-1]
    # Only another thread could give it work.
    is_idle_worker = last.file.endswith("/concurrent/futures/thread.py") and last.function == "_worker"
    return not thread.main and (is_idle_worker or (bool(files) and is_known))
