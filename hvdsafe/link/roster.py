"""The latest state of every rank that this monitor has heard of, and the answers to its questions."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterable
from typing import Any

from hvdsafe.diagnosis.state import RankState


class Roster:
    def __init__(self) -> None:
        self._states: dict[int, RankState] = {}
        self._question = ""
        self._answers: dict[int, Any] = {}
        self._unanswered: set[int] = set()
        self._lock = threading.Lock()
        self._all_answered = threading.Event()
        self.news = threading.Event()  # set when a state should be judged at once

    def update(self, state: RankState) -> None:
        known = self._states.get(state.rank)
        # States can overtake each other on two paths. Nothing brings a rank back to life.
        if known is None or state.dead or not known.dead:
            self._states[state.rank] = state
        if (state.dead or state.failure or state.overdue) and (known is None or _alarm(known) != _alarm(state)):
            self.news.set()

    def known(self) -> dict[int, RankState]:
        return self._states.copy()

    def open_question(self, question: str, ranks: Collection[int]) -> None:
        with self._lock:
            self._question, self._answers, self._unanswered = question, {}, set(ranks)
            if ranks:
                self._all_answered.clear()
            else:
                self._all_answered.set()

    def add_answer(self, question: str, ranks: Iterable[int], answer: Any) -> bool:
        """False if the question was not asked here."""
        with self._lock:
            if question != self._question:
                return False
            for rank in ranks:
                self._answers[rank] = answer
                self._unanswered.discard(rank)
            if not self._unanswered:
                self._all_answered.set()
            return True

    def await_answers(self, seconds: float) -> dict[int, Any]:
        self._all_answered.wait(min(seconds, threading.TIMEOUT_MAX))
        with self._lock:
            return dict(self._answers)


def _alarm(state: RankState) -> tuple[bool, str, bool]:
    return state.dead, state.failure, bool(state.overdue)
