"""Puts the leader's questions to all monitors. Each round has a limit, and goes on without those that do not answer."""

from __future__ import annotations

from collections.abc import Collection
from typing import Callable

from hvdsafe.diagnosis.roles import Job
from hvdsafe.link.interface import Link
from hvdsafe.link.roster import Round
from hvdsafe.model.messages import Message, Poll
from hvdsafe.model.stages import Pacer, Steps, Wait
from hvdsafe.model.state import Limits, Phase
from hvdsafe.util import debug

HURRIED = 0.1  # with a rank dead, the launcher is about to end the rest and stop listening
_SECONDS_PER_RANK = 1 / 4000


class Rounds:
    def __init__(self, link: Link, limits: Callable[[], Limits], pacer: Pacer) -> None:
        self._link, self._limits, self._pacer = link, limits, pacer

    def job(self) -> Job:
        now = self._pacer.now()
        return Job(now, self._link.states(now), self._limits())

    def reachable(self) -> list[int]:
        """Returns the ranks whose monitors can answer. One stays a while after its rank's crash, not after its exit."""
        job = self.job()
        return [
            state.rank
            for state in job.states
            if state.pid
            and job.now - state.seen_at <= job.limits.silence
            and not state.process.is_unwatched
            and not state.process.has_monitor_left
            and not (state.dead and state.phase is Phase.FINALIZING)
        ]

    def tell(self, order: Message) -> None:
        self._link.ask(order, ())

    def ask(self, question: Message, ranks: Collection[int], seconds: float) -> Steps[Round]:
        answers = self._link.ask(question, ranks)
        yield Wait(self._pacer.now() + seconds + len(ranks) * _SECONDS_PER_RANK, answers.is_complete)
        debug.log(f"{len(answers.answers)} monitors have answered {type(question).__name__}, of {len(ranks)} asked")
        return answers

    def poll(self, is_hurried: bool = False) -> Steps[bool]:
        """Refreshes all states, touching no rank. False if a monitor within reach did not answer."""
        answers = yield from self.ask(Poll(), self.reachable(), HURRIED if is_hurried else 1.0)
        return answers.is_complete()
