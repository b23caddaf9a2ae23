"""Keeps and sends one process's events in their order, on threads, and warns once of each receiver that fails."""

from __future__ import annotations

from concurrent import futures
from concurrent.futures import Future
from typing import Callable

from hvdsafe.events import delivery
from hvdsafe.events.event import JobEvent
from hvdsafe.util import threads
from hvdsafe.util.text import say


class Outbox:
    def __init__(self, file_limit: float) -> None:
        self._file_limit = file_limit
        self._sending: list[Future[None]] = []
        self._failed_receivers: set[str] = set()

    @property
    def pending(self) -> list[Future[None]]:
        return [sending for sending in self._sending if not sending.done()]

    def send(self, news: JobEvent, receivers: delivery.Receivers, keep: Callable[[], None]) -> Future[None]:
        """`keep` writes the event to a file. The future is done when all receivers have taken it or had their time."""
        earlier = self.pending

        def deliver() -> None:
            futures.wait(earlier, delivery.FOR_EARLIER_EVENTS)
            keeping = threads.start("files", keep)
            for name, failure in delivery.deliver(news, receivers).items():
                if name not in self._failed_receivers:
                    self._failed_receivers.add(name)
                    say(delivery.warning(name, failure))
            threads.finishes(keeping, self._file_limit)

        sending = threads.start("events", deliver)
        self._sending = [*earlier, sending]
        return sending
