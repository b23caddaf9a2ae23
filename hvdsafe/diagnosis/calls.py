"""Compares the collectives that the ranks' GPUs are in. Their programs have run ahead, and tell nothing of that."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from hvdsafe.diagnosis.roles import Job, Role
from hvdsafe.model.causes import Cause
from hvdsafe.model.state import Call, CallState, Doing, RankState
from hvdsafe.model.verdict import Verdict
from hvdsafe.util.text import name_ranks, ranks_do, unpack_ranks

_SIDES_TOLD = 4


def by_collective(job: Job) -> dict[tuple[str, int], dict[int, Call]]:
    """Returns, for each group and number, the calls by rank."""
    by_rank: dict[tuple[str, int], dict[int, Call]] = defaultdict(dict)
    for state in job.states:
        for call in state.queue.calls:
            if call.number or call.state is CallState.RUNNING:  # any other transfer may be of another message
                by_rank[call.group, call.number][state.rank] = call
    return by_rank


def decide(job: Job) -> Verdict | None:
    """Returns a verdict if the calls alone show a mismatch or a failed transfer."""
    found = by_collective(job).values()
    unfinished = [calls for calls in found if any(c.state is not CallState.FINISHED for c in calls.values())]
    different = next((calls for calls in unfinished if len({call.signature for call in calls.values()}) > 1), None)
    return _mismatch(different) if different else _failed_transfer(job, unfinished)


def _mismatch(calls: dict[int, Call]) -> Verdict:
    by_signature = defaultdict(list)
    for rank, call in sorted(calls.items()):
        by_signature[call.signature].append(rank)
    sides = sorted(by_signature.values(), key=len, reverse=True)
    told = [f"{ranks_do(side, 'has', 'have')} queued {calls[side[0]].text}" for side in sides]
    return blame_minority(sides, told)


def blame_minority(sides: Sequence[Sequence[int]], told: Sequence[str]) -> Verdict:
    """`sides` has the largest first, and `told` says what each does. A tie has no culprit."""
    why = ", but ".join(told[:2]) + "".join(f"; {more}" for more in told[2:_SIDES_TOLD])
    if len(sides[0]) == len(sides[1]):
        return Verdict(Cause.MISMATCH, (), why, suspects=tuple(sorted(rank for side in sides for rank in side)))
    return Verdict(Cause.MISMATCH, tuple(sorted(rank for side in sides[1:] for rank in side)), why)


def _failed_transfer(job: Job, unfinished: Sequence[dict[int, Call]]) -> Verdict | None:
    stalled: list[tuple[Call, set[int]]] = []
    for calls in unfinished:
        call = next((call for call in calls.values() if call.state is CallState.RUNNING), None)
        if call is None:
            continue
        members = members_of(job, call)
        missing = [rank for rank in members if not _has_joined(job, job.states[rank], call)]
        # Calls that share a stream or a batch hold each other up, so a rank that is missing from any may explain all.
        if any(job.roles[rank] is not Role.WAITING for rank in missing):
            return None
        if not missing:
            stalled.append((call, members))
    # Shutting down stops the backend's bookkeeping, so the call may have finished since.
    if not stalled or any(state.work.doing is Doing.SHUTDOWN for state in job.states):
        return None
    why = f"{name_ranks(stalled[0][1])} have all started {stalled[0][0].text}, and it does not finish"
    suspects = tuple(sorted({rank for _, ranks in stalled for rank in ranks}))
    if all(call.has_whole_signature for call, _ in stalled):
        return Verdict(Cause.NETWORK, (), why, suspects)
    return Verdict(Cause.UNKNOWN, (), f"{why}; either its sizes do not fit together, or the network fails", suspects)


def members_of(job: Job, call: Call) -> set[int]:
    if call.members:
        return unpack_ranks(call.members, len(job.states))
    # A rank whose groups are not known may be one.
    counted = {state.rank: {count.group for count in state.groups.counts} for state in job.states}
    return {rank for rank, groups in counted.items() if call.group in groups or not groups}


def is_awaited_in_next_call(job: Job, state: RankState) -> bool:
    """Returns whether another GPU is in the call that this rank's has ahead of it."""
    ahead = {(call.group, call.number) for call in state.queue.unfinished}
    running = (call for other in job.states for call in other.queue.having(CallState.RUNNING))
    return any((call.group, call.number) in ahead for call in running)


def _has_joined(job: Job, state: RankState, call: Call) -> bool:
    for own in state.queue.calls:
        if own.group != call.group:
            continue
        is_past_it = call.number and own.number >= call.number and own.state is CallState.FINISHED
        if is_past_it or (own.number == call.number and own.state is CallState.RUNNING):
            return True
    # A transfer can break off when some members already have their result.
    are_all_counted = len(job.lags) == len(job.states)
    return bool(call.number) and state.queue.is_drained and are_all_counted and not job.lags[state.rank].is_behind


def position(job: Job, state: RankState) -> str:
    """Returns between which collectives its GPU is, to follow "its GPU". Empty if that is not known."""
    if state.queue.is_at_own_work:
        done = "".join(f"has finished {call.text}, and " for call in state.queue.having(CallState.FINISHED)[-1:])
        return f"{done}has not reached {state.queue.unfinished[0].text}"
    if not state.queue.is_drained:
        return ""
    # Such a rank has not read its own calls. Those that wait for it have finished the same ones.
    own = {(count.group, count.begun) for count in state.groups.counts}
    for other in job.states:
        for last in other.queue.having(CallState.FINISHED):
            following = next((call for call in other.queue.unfinished if call.group == last.group), None)
            if following and (last.group, last.number) in own:
                return f"has finished {last.text}, and has not been given {following.text}"
    return "has finished all the collectives that it was given"
