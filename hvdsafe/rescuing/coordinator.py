"""Has one healthy rank after another try to save the job's work, and says how that went."""

from __future__ import annotations

from typing import Any

from hvdsafe.diagnosis.roles import Job
from hvdsafe.link.rounds import Rounds
from hvdsafe.model.evidence import NO_EVIDENCE, RescueAttempt, RescueOutcome
from hvdsafe.model.messages import Hold, Save
from hvdsafe.model.stages import Steps
from hvdsafe.model.state import RankState
from hvdsafe.model.verdict import Verdict
from hvdsafe.report import headline
from hvdsafe.rescuing import rescuers
from hvdsafe.util import codec
from hvdsafe.util.text import duration

_MOST_ATTEMPTS = 3
_TRAVEL = 8.0  # with the rank's checks before and after its save
_NOBODY = "nothing was saved: no healthy rank has a rescue function and is past its first step"


def _patience(state: RankState) -> float:
    """Returns the seconds for the rank to reach its next collective."""
    return min(2 + 2 * state.pace.step_time, max(state.limit.rescue_seconds, 2.0))


def _time_for(state: RankState) -> float:
    return _patience(state) + state.limit.rescue_seconds + _TRAVEL


def time_limit(job: Job) -> float:
    return _MOST_ATTEMPTS * max((_time_for(state) for state in job.states if state.limit.rescue_seconds), default=0.0)


def run(verdict: Verdict, report: str | None, rounds: Rounds) -> Steps[dict[str, Any]]:
    """Gives the report's `rescue`."""
    tried: list[tuple[RankState, RescueAttempt]] = []
    for state in rescuers.candidates(verdict, rounds.job())[:_MOST_ATTEMPTS]:
        seconds = _time_for(state)
        rounds.tell(Hold(seconds + _TRAVEL))
        yield from rounds.poll()
        job = rounds.job()
        order = Save(
            state.rank,
            verdict.cause.value,
            verdict.culprits,
            headline.summary(verdict),
            report,
            _patience(state),
            rescuers.absent_after(job),
            rescuers.starved_after(verdict, job),
        )
        answers = yield from rounds.ask(order, [state.rank], seconds)
        attempt = answers.answers.get(state.rank, NO_EVIDENCE).rescue
        tried.append((job.states[state.rank], attempt or RescueAttempt(RescueOutcome.FAILED, "it did not answer")))
        if tried[-1][1].outcome in (RescueOutcome.SAVED, RescueOutcome.HALF_STEP):
            break
    if not tried:
        return {"outcome": "nobody", "rank": None, "step": None, "position": "", "text": _NOBODY, "attempts": []}
    state, last = tried[-1]
    return {
        "outcome": last.outcome.value,
        "rank": state.rank,
        "step": last.step,
        "position": last.position,
        "text": "; before that, ".join(_describe(*attempt) for attempt in reversed(tried)),
        "attempts": [{"rank": state.rank, **codec.encode(attempt)} for state, attempt in tried],
    }


def _describe(state: RankState, attempt: RescueAttempt) -> str:
    if attempt.outcome is RescueOutcome.SKIPPED:
        return f"rank {state.rank} skipped the save, because {attempt.detail}"
    if attempt.outcome is RescueOutcome.FAILED:
        return f"rank {state.rank} failed to save: {attempt.detail}"
    if attempt.outcome is RescueOutcome.UNCONFIRMED:
        return f"the function returned on rank {state.rank}, but was not seen to write a file, and returned no new path"
    notes = f" ({state.pace.other_notes})" if state.pace.other_notes else ""
    place = f" to {attempt.path}" if attempt.path else ""
    saved = f"rank {state.rank} saved {attempt.position or 'its work'}{notes}{place} in {duration(attempt.seconds)}"
    return f"{saved}, but this may not be a whole step, because {attempt.detail}" if attempt.detail else saved
