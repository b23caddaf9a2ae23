"""Tells the ranks that only wait from the ranks they wait for."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from hvdsafe.diagnosis import counts
from hvdsafe.model.state import CallState, Doing, Inspector, Limits, Phase, RankState, Waiting
from hvdsafe.util.text import unpack_ranks

# Horovod warns of tensors that have waited for a second or more. Half of that allows for when a monitor looks.
_SHORTEST_STALL = 0.5


class Role(enum.Enum):
    LOST = "out of reach"
    FINISHED = "finished"
    WAITING = "waiting"
    UNDECIDED = "in a step"  # in a compiled step with collectives, where it may work or wait
    ON_ITS_OWN = "on its own"


class Job:
    """The states of all ranks at one moment, with what follows from them."""

    def __init__(self, now: float, states: Sequence[RankState], limits: Limits) -> None:
        self.now, self.states, self.limits = now, states, limits
        # The ranks that are alive and within reach.
        self.present = [state for state in states if not state.dead and not self.is_lost(state)]
        self._all_finalize = all(state.phase is Phase.FINALIZING for state in self.present)
        warning = _current_warning(states)
        self._owed_at = warning.stall_at
        self._owed = {rank: names for ranks, names in warning.stall for rank in unpack_ranks(ranks, len(states))}
        self._all_owed = {name for names in set(self._owed.values()) for name in names.split(", ")}
        self._someone_owes_nothing = any(self.owed(state) == "" for state in self.present if state.work.collective)
        self.lags = counts.compare([state for state in states if not self.is_lost(state)])
        behind = [state for state in states if state.rank in self.lags and self.lags[state.rank].is_behind]
        self._all_behind_wait = all(state.work.doing in (Doing.COLLECTIVE, Doing.VOTE) for state in behind)
        self.roles = {state.rank: self._role(state) for state in states}

    def having(self, *roles: Role) -> list[RankState]:
        return [state for state in self.states if self.roles[state.rank] in roles]

    def is_lost(self, state: RankState) -> bool:
        return not state.dead and (state.process.is_unwatched or self.now - state.seen_at > self.limits.silence)

    def owed(self, state: RankState) -> str | None:
        """Returns the tensors that the backend misses from this rank: empty if none, None if it has not said."""
        return self._owed.get(state.rank, "") if self._owed and self._owed_at >= state.work.since else None

    def active_at(self, state: RankState) -> float:
        return state.stalled_since if self._is_held_in_finalize(state) else state.active_at

    def waiting(self, state: RankState) -> tuple[Waiting, float]:
        """Returns the rank's kind of waiting, and since when."""
        if self._is_held_in_finalize(state) and state.liveness.waiting is not Waiting.DECLARED:
            return Waiting.BLOCKED, state.stalled_since
        earliest = state.active_at if state.liveness.waiting is Waiting.BLOCKED else state.stalled_since
        return state.liveness.waiting, max(state.liveness.waiting_since, earliest)

    def spins(self, state: RankState) -> bool:
        return state.liveness.spins and not state.stopped and not self._is_held_in_finalize(state)

    def _is_held_in_finalize(self, state: RankState) -> bool:
        # MPI_Finalize waits for all ranks. Until they are there, what one does in it is of no help to the others.
        return state.phase is Phase.FINALIZING and not self._all_finalize

    def _role(self, state: RankState) -> Role:
        if self.is_lost(state):
            return Role.LOST
        if state.dead or state.phase is Phase.FINALIZING or state.work.doing is Doing.SHUTDOWN:
            return Role.FINISHED
        if state.phase is Phase.INIT or state.pace.retrying:
            return Role.WAITING
        by_collectives = _role_by_gpu(state) or self._role_by_counts(state)
        if by_collectives is not None:
            return by_collectives
        if not state.work.collective or state.liveness.has_endless_input:
            return Role.ON_ITS_OWN
        if state.work.doing is not Doing.CALL:
            return Role.UNDECIDED if state.work.background else Role.WAITING
        owed = self.owed(state)
        if owed is None:
            return Role.UNDECIDED
        # When every rank owes something, one that has submitted what others owe is in a different collective.
        if not owed or (not self._someone_owes_nothing and set(owed.split(", ")) < self._all_owed):
            return Role.WAITING
        return Role.ON_ITS_OWN

    def _role_by_counts(self, state: RankState) -> Role | None:
        """Finds the role in waits that no hook sees, such as those in native code or for the GPU."""
        lag, work = self.lags.get(state.rank), state.work
        is_plain = work.doing in (Doing.COLLECTIVE, Doing.VOTE, Doing.INPUT) and not work.background
        if lag is None or is_plain:
            return None
        # Waits release the GIL. A rank that holds it is in none, and may only seem ahead of another that holds it too.
        works = not work.collective and state.liveness.waiting is Waiting.OPAQUE and bool(state.liveness.reason)
        is_ahead = lag.is_surely_ahead if works else lag.is_ahead
        if is_ahead and not state.groups.changed_at_last_read:
            # Outside a step it may have left an asynchronous collective running, and now owe something else.
            may_owe = not work.collective and (lag.is_behind or self._all_behind_wait)
            return Role.UNDECIDED if may_owe else Role.WAITING
        if lag.is_behind:
            return Role.ON_ITS_OWN
        return Role.WAITING if work.collective and lag.has_joined_a_waiter else None


def _role_by_gpu(state: RankState) -> Role | None:
    """Finds the role where the program has run ahead of its GPU."""
    running = state.queue.having(CallState.RUNNING)
    if not running:
        return Role.ON_ITS_OWN if state.queue.is_at_own_work else None
    # A program may begin to receive long before it needs the message, and then owe the sender something.
    is_held_up = any(call.number for call in running) or state.work.collective or state.liveness.spins
    return Role.WAITING if is_held_up else Role.UNDECIDED


def _current_warning(states: Sequence[RankState]) -> Inspector:
    # A warning is dated when it is read. If no rank had been waiting by then, it is about a step that is over.
    warning = max((state.inspector for state in states), key=lambda inspector: inspector.stall_at)
    began = [state.work.since for state in states if state.work.collective]
    return warning if any(since <= warning.stall_at - _SHORTEST_STALL for since in began) else Inspector()


def how_far(state: RankState) -> str:
    """Returns its position, in the program's own numbers where they are known."""
    pace = state.pace
    if pace.position or not pace.counts_calls:
        return pace.position or f"step {pace.step}"
    return "after 1 call" if pace.step == 1 else f"after {pace.step} calls"


def describe(state: RankState) -> str:
    """Returns what a rank is in, to follow the word "in"."""
    if state.phase is Phase.LOADING:
        return "start-up, before init"
    if state.phase is Phase.INIT:
        return "init"
    running = state.queue.having(CallState.RUNNING)
    if running:
        return running[0].text
    if state.work.doing is not Doing.PYTHON:
        return state.work.name
    if state.phase is Phase.FINALIZING:
        return "shutdown"
    if state.phase is Phase.EXITING:
        return "exit handlers or remaining threads"
    if state.work.section:
        return f'section "{state.work.section}"'
    return "a wait for the GPU" if may_wait_for_gpu(state) else "Python code"


def may_wait_for_gpu(state: RankState) -> bool:
    return bool(state.queue.unfinished) or (state.liveness.spins and state.device.gpu_use == 100)
