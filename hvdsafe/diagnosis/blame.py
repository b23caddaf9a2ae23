"""Given that the job is not moving: whose fault is it?"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from hvdsafe.diagnosis import calls
from hvdsafe.diagnosis.roles import Job, Role, describe
from hvdsafe.model.causes import SAME_TRANSFER, Cause
from hvdsafe.model.state import NEVER, Doing, Held, RankState
from hvdsafe.model.verdict import Verdict, ranks_of
from hvdsafe.util.text import duration, name_ranks, ranks_do


def blame(job: Job, candidates: Sequence[RankState], why: str) -> Verdict:
    """Picks among `candidates`, the strongest evidence first."""

    def having(role: Role) -> list[RankState]:
        return [state for state in candidates if job.roles[state.rank] is role]

    lost = having(Role.LOST)
    if lost:
        heard = job.now - max(state.seen_at for state in lost)
        news = f"nothing heard from {name_ranks(ranks_of(lost))}"
        news += f" for {duration(heard)}" if heard < float("inf") else " at any time"
        return Verdict(Cause.UNREACHABLE, ranks_of(lost), f"{why}; {news}")
    # Any rank may touch a disk for a moment, so disk sleep counts only against those that others wait for.
    frozen = [state for state in candidates if state.stopped]
    frozen = frozen or [state for state in having(Role.ON_ITS_OWN) if state.process.held is Held.DISK_SLEEP]
    if frozen:
        how = "stopped by a signal or a debugger" if frozen[0].stopped else "in uninterruptible disk sleep"
        return Verdict(Cause.FROZEN, ranks_of(frozen), f"{why}; the process is {how}")
    proven = calls.decide(job) or _blame_derailed(job, candidates)
    if proven:
        return proven._replace(why=f"{why}; {proven.why}")
    on_their_own = having(Role.ON_ITS_OWN)
    if on_their_own:
        return _blame_stuck(on_their_own, why)
    undecided = having(Role.UNDECIDED)
    if undecided:
        if len(undecided) == 1:
            return _blame_stuck(undecided, why)
        return Verdict(Cause.UNKNOWN, (), why, suspects=ranks_of(undecided))
    waiting = job.having(Role.WAITING)
    mismatch = blame_mismatch(job, waiting)
    if mismatch:
        return mismatch._replace(why=f"{why}; {mismatch.why}")
    if len(job.states) == 1:
        return _blame_stuck(job.states, why)
    # Where collectives are queued, a rank that has arrived may have a GPU that has not.
    have_all_started = len(waiting) == len(job.states) and not any(state.groups.is_queued for state in waiting)
    summary = SAME_TRANSFER if have_all_started else ""
    why += "; every rank has arrived, yet none gets on"
    return Verdict(Cause.UNKNOWN, (), why, suspects=ranks_of(waiting), summary=summary)


def _blame_derailed(job: Job, candidates: Sequence[RankState]) -> Verdict | None:
    """Blames the ranks that have caught an error and gone on to another collective than the rest."""
    # That holds whatever Horovod says, whose first warnings name only one of the two sides as missing.
    caught = [state for state in candidates if state.trouble.last_error]
    rest = [state for state in candidates if not state.trouble.last_error]
    if not caught or not rest or not all(state.work.collective and not state.finished for state in candidates):
        return None
    if set(map(describe, caught)) & set(map(describe, rest)) or len({state.work.among for state in candidates}) > 1:
        return None
    places = [f"{ranks_do(ranks_of(side), 'is', 'are')} in {describe(side[0])}" for side in (rest, caught)]
    return Verdict(Cause.MISMATCH, ranks_of(caught), ", but ".join(places))


def _blame_stuck(stuck: Sequence[RankState], why: str) -> Verdict:
    for_input = all(state.work.doing is Doing.INPUT or state.liveness.has_endless_input for state in stuck)
    return Verdict(Cause.INPUT_STALL if for_input else Cause.STUCK, ranks_of(stuck), why)


def raised_in_its_last_collective(state: RankState) -> bool:
    return state.pace.raised_at > NEVER and state.pace.raised_at >= state.pace.synced_at


def blame_mismatch(job: Job, waiting: Sequence[RankState]) -> Verdict | None:
    """If these ranks wait in different collectives, blames all but the largest side."""
    by_place: dict[tuple[str, str, str], list[RankState]] = defaultdict(list)
    are_groups_known = all(any(count.is_awaited for count in state.groups.counts) for state in waiting)
    for state in waiting:
        # Two waits of the same name may still differ in what the rank owes, or in their group.
        owed = job.owed(state) if state.work.doing is not Doing.VOTE else None
        groups = [count.group for count in state.groups.counts if count.is_awaited and are_groups_known]
        difference = f" without submitting {owed}" if owed else "".join(f" of {group}" for group in groups[:1])
        by_place[describe(state), state.work.among, difference].append(state)
    if len(by_place) < 2:
        return None
    places = sorted(by_place, key=lambda place: (-len(by_place[place]), place))
    sides = [by_place[place] for place in places]
    names = [name for name, _, _ in places]
    told = []
    for (name, _, difference), side in zip(places, sides):
        told.append(f"{ranks_do(ranks_of(side), 'is', 'are')} in {name}{difference if names.count(name) > 1 else ''}")
    verdict = calls.blame_minority(list(map(ranks_of, sides)), told)
    derailed = [ranks_of(side) for side in sides if all(map(raised_in_its_last_collective, side))]
    if verdict.culprits or len(derailed) != 1:
        return verdict
    why = f"{verdict.why}; {name_ranks(derailed[0])} left the last collective with an error"
    return Verdict(Cause.MISMATCH, derailed[0], why)
