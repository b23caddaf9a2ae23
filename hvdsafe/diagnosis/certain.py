"""What needs no deadline: deaths, exceptions, different barriers, and a rank that left too soon."""

from __future__ import annotations

import signal
from collections.abc import Sequence

from hvdsafe.diagnosis.blame import blame_mismatch, raised_in_its_last_collective
from hvdsafe.diagnosis.roles import Job, Role, how_far
from hvdsafe.model.causes import Cause
from hvdsafe.model.state import NEVER, Doing, Failure, Phase, RankState
from hvdsafe.model.verdict import Verdict, ranks_of
from hvdsafe.util.linux import ASKED_TO_END
from hvdsafe.util.text import name_ranks, ranks_do

_INTERRUPTED_STATUSES = {status for number in ASKED_TO_END for status in (-number, 128 + number)}
# Troubles this soon after SIGTERM or Ctrl-C are its effects. Schedulers send SIGKILL after 30 to 120 s.
AFTERMATH = 150.0
# A rank that takes more steps than this after a signal was not ended by it.
_STEPS_TO_STOP = 5
# Ranks that are killed this close together were killed by one hand.
TOGETHER = 0.1
# A rank that is finishing the last collective needs this long at most, once a peer has finished it.
_LAST_COLLECTIVE = 2.0
_UNWINDING = 2.0
_FAILURE_CAUSES = {
    Failure.EXCEPTION: Cause.EXCEPTION,
    Failure.REQUESTED: Cause.REQUESTED,
    Failure.GPU_FAULT: Cause.GPU_ERROR,
}


def died_violently(state: RankState) -> bool:
    is_in_order = state.process.status == 0 or (state.process.status is None and state.process.left_at > NEVER)
    return state.dead and state.phase is not Phase.FINALIZING and not is_in_order


def vanished(state: RankState) -> bool:
    """Returns whether it reported success without shutting down, as `os._exit(0)` does."""
    return (
        state.dead
        and state.process.status == 0
        and state.process.left_at == NEVER
        and state.phase is not Phase.FINALIZING
    )


def _trouble_at(state: RankState) -> float:
    """Returns when the rank first went wrong by itself; NEVER if it has not."""
    if state.trouble.failure in _FAILURE_CAUSES or state.trouble.failure is Failure.INTERRUPT:
        return state.trouble.failed_at
    return state.process.died_at if died_violently(state) and not state.failed else NEVER


def was_interrupted(state: RankState) -> bool:
    return state.trouble.failure is Failure.INTERRUPT or (
        not state.failed and state.process.status in _INTERRUPTED_STATUSES
    )


def _was_signalled_before(state: RankState, troubled: RankState, at: float) -> bool:
    """Returns whether a signal that this rank handled explains the trouble at that time."""
    if not at - AFTERMATH <= state.process.signalled_at <= at:
        return False
    # A scheduler's SIGKILL follows its SIGTERM however far the job has come.
    return heeds_a_signal(state) or (troubled.process.status == -signal.SIGKILL and _maybe_killed(troubled))


def heeds_a_signal(state: RankState) -> bool:
    """Returns whether it was asked to end, and has not trained on since."""
    return state.process.signalled_at > NEVER and state.pace.step - state.process.signalled_step <= _STEPS_TO_STOP


def chose_its_end(state: RankState) -> bool:
    """Returns whether its program came to an end of its own.

    What such a rank has started, such as an upload, is meant.
    """
    if state.trouble.failure is Failure.INTERRUPT:
        return False
    if state.dead and not died_violently(state):
        return True
    # The launcher's SIGKILL may come while the rank exits, and older kernels do not tell us the status.
    is_past_its_handler = state.phase >= Phase.EXITING or (state.dead and (state.process.status or 0) >= 0)
    return is_past_its_handler and _was_signalled_before(state, state, state.seen_at)


def interruption(job: Job) -> RankState | None:
    """Returns the rank that shows that the job was told to end, if that came before every other trouble."""
    events = [(_trouble_at(state), state) for state in job.states if _trouble_at(state) > NEVER]
    # Ranks that leave after a signal may only have come to their end. It takes one that still needs them to tell.
    if not events and (job.having(Role.WAITING) or any(state.failed for state in job.states)):
        events = [(state.process.left_at, state) for state in job.states if state.process.left_at > NEVER]
    if not events:
        return None
    at, first = min(events, key=lambda event: (event[0], was_interrupted(event[1]), _signature(event[1])))
    if first.trouble.failure is Failure.REQUESTED:
        return None
    if was_interrupted(first) or any(_was_signalled_before(state, first, at) for state in job.states):
        return first
    if first.dead and first.work.collective and (first.process.status or 0) > 0 and job.having(Role.LOST):
        return first  # MPI exits when a peer's connection closes, and that peer's monitor knows why
    all_killed = all(
        state.process.status == first.process.status and 0 <= state.process.died_at - at <= TOGETHER
        for state in job.states
    )
    return first if all_killed and len(job.states) > 1 and _maybe_killed(first) else None


def _maybe_killed(state: RankState) -> bool:
    return state.dead and state.process.status in (None, -signal.SIGKILL) and not state.process.oom_killed


def has_fresh_kill(job: Job) -> bool:
    # Its verdict waits to see whether the same hand kills the rest.
    killed = [state for state in job.states if died_violently(state) and _maybe_killed(state)]
    return any(job.now - state.process.died_at < TOGETHER for state in killed)


def first_trouble(job: Job) -> Verdict | None:
    troubled = [state for state in job.states if _trouble_at(state) > NEVER and not was_interrupted(state)]
    if not troubled:
        return None
    at = min(map(_trouble_at, troubled))
    # Ties are broken by what happened, never by rank number.
    first = min((state for state in troubled if _trouble_at(state) == at), key=_signature)
    if first.trouble.failure in _FAILURE_CAUSES:
        alike = [state for state in troubled if _signature(state) == _signature(first)]
        status = 1 if first.trouble.failure is Failure.EXCEPTION else None
        return Verdict(
            _FAILURE_CAUSES[first.trouble.failure],
            ranks_of(alike),
            first.trouble.failure_text,
            final=True,
            status=status,
        )
    if _maybe_killed(first) and job.now - at < TOGETHER and not all(state.dead for state in job.states):
        return None  # the same hand may be about to kill the rest
    alike = [
        state for state in troubled if _signature(state) == _signature(first) and state.process.died_at - at <= TOGETHER
    ]
    return Verdict(Cause.CRASH, ranks_of(alike), _how_it_died(first), final=True, status=exit_status(first))


def _signature(state: RankState) -> tuple[str, str, int]:
    return state.trouble.failure, state.trouble.failure_text, 0 if state.failed else state.process.status or 0


def exit_status(state: RankState) -> int | None:
    """Returns the rank's own status as a shell shows it; None where it is unknown or would mean success."""
    if not state.process.status:
        return None
    return 128 - state.process.status if state.process.status < 0 else state.process.status


def _how_it_died(state: RankState) -> str:
    if state.process.oom_killed:
        return "it was killed by SIGKILL as the kernel's out-of-memory killer struck on its host"
    if state.process.status is None:
        return "its process vanished without shutting down"
    if state.process.status > 0:
        return f"it exited with status {state.process.status} without shutting down"
    names = {int(member): member.name for member in signal.Signals}
    return f"it was killed by {names.get(-state.process.status, f'signal {-state.process.status}')}"


def different_votes(job: Job) -> Verdict | None:
    met = [state for state in job.states if state.trouble.failure is Failure.MISMATCH]
    voting = [state for state in job.present if state.work.doing is Doing.VOTE]
    if not met:
        return None
    # A rank that has left a loop votes in the background. It may have left by an exception that is still on its way.
    is_recent = job.now - min(state.trouble.failed_at for state in met) < _UNWINDING
    verdict = None if is_recent and any(state.work.background for state in voting) else blame_mismatch(job, voting)
    return None if verdict is None else verdict._replace(final=True)


def early_exit(job: Job) -> Verdict | None:
    with_peer_errors = [state for state in job.states if state.trouble.failure is Failure.PEER_ERROR]
    finished = [state for state in job.states if state.finished and state.trouble.failure is not Failure.PEER_ERROR]
    gone = [state for state in finished if not died_violently(state)]
    if not gone:
        # Only errors about a peer, and no sign of that peer: the first of them is all there is to show.
        first = min(
            with_peer_errors, key=lambda state: (state.trouble.failed_at, state.trouble.failure_text), default=None
        )
        if first is None or job.now - first.trouble.failed_at < _LAST_COLLECTIVE:
            return None
        return Verdict(Cause.UNKNOWN, (), first.trouble.failure_text, ranks_of(with_peer_errors), final=True, status=1)
    left_at = min(map(_gone_at, gone))
    votes = min(state.pace.votes for state in gone)
    killed = [state for state in finished if died_violently(state) and state.work.collective]
    any_vanished = any(map(vanished, gone))
    waiting = [state for state in job.having(Role.WAITING) if _needs(state, votes, left_at, any_vanished)]
    needing = with_peer_errors + killed + waiting
    if not needing:
        return None
    # A peer that caught the error and left too did so later.
    first_gone = [state for state in gone if not raised_in_its_last_collective(state)]
    first_gone = first_gone or [state for state in gone if _gone_at(state) - left_at <= TOGETHER]
    return blame_early_exit(first_gone, needing)._replace(final=True)


def _gone_at(state: RankState) -> float:
    return next(at for at in (state.process.left_at, state.process.died_at, state.seen_at) if at > NEVER)


def _needs(state: RankState, votes_of_gone: int, left_at: float, any_vanished: bool) -> bool:
    # Counts show that a rank waits, but it may be for a group that the ranks which have gone were not in.
    is_known_by_counts = bool(state.groups.counts) and state.work.doing not in (Doing.COLLECTIVE, Doing.VOTE)
    if state.work.among or state.phase is Phase.INIT or is_known_by_counts:
        return False
    if state.work.doing is Doing.VOTE:
        return state.pace.votes > votes_of_gone
    # Horovod fails its collectives once a rank has shut it down, but not if the rank just vanished.
    return any_vanished and state.seen_at - max(left_at, state.work.since) > _LAST_COLLECTIVE


def blame_early_exit(gone: Sequence[RankState], needing: Sequence[RankState]) -> Verdict:
    statuses = {status for status in map(exit_status, gone) if status}
    how = f" with exit status {max(statuses)}" if statuses else ""
    others = ranks_do(ranks_of(needing), "still needs", "still need")
    furthest = how_far(max(gone, key=lambda state: state.pace.step))
    why = f"{name_ranks(ranks_of(gone))} ended{how} ({furthest}), but {others} {'it' if len(gone) == 1 else 'them'}"
    # A program that catches the error of a framework's call, and then exits with a failure, has failed of that error.
    have_failed = all(exit_status(state) and state.trouble.last_error for state in gone)
    cause = Cause.EXCEPTION if have_failed else Cause.EARLY_EXIT
    return Verdict(cause, ranks_of(gone), why, status=max(statuses, default=None))
