"""Keeps the history of `hvdsafe retry`, and sends its events."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from hvdsafe.events import delivery, event
from hvdsafe.events.outbox import Outbox
from hvdsafe.jobdir import store
from hvdsafe.launchers import launcher
from hvdsafe.options import Options
from hvdsafe.retry import history, history_text
from hvdsafe.retry.briefing import Briefing
from hvdsafe.retry.history import AttemptRecord, History
from hvdsafe.util import scrub, threads
from hvdsafe.util.text import say

_FILE_LIMIT = 5.0


class Journal:
    def __init__(self, options: Options) -> None:
        self.records: list[AttemptRecord] = []
        self._name = launcher.new_job_name()
        self._base = Path(options.dir)
        self._folder: Path | None = None  # of the last attempt, if it has a report
        self._written: Path | None = None
        self._receivers = delivery.Receivers.of_this_process(options)
        self._experiment = options.name or launcher.scheduled_name()
        self._outbox = Outbox(_FILE_LIMIT)

    @property
    def is_sending(self) -> bool:
        return bool(self._outbox.pending)

    def add(self, record: AttemptRecord, folder: Path | None) -> None:
        self.records.append(record)
        self._folder = folder
        if folder is not None and folder.name == record.job:  # the program may have chosen another `dir`
            self._base = folder.parent

    def take_briefing(self, briefing: Briefing | None) -> None:
        """Goes by what the job was given, which includes the variables that retry itself has read."""
        if briefing is not None:
            scrub.hide_in_full(briefing.receivers.urls)
            self._experiment = briefing.name
            self._receivers = briefing.receivers if briefing.receivers.names else self._receivers

    def save(self, outcome: str, reason: str = "") -> None:
        path, content = history.path_in(self._base, self._name), History(tuple(self.records), outcome, reason)

        def write() -> bool:
            history.write(path, content)
            if self._written is not None and not path.samefile(self._written):
                self._written.unlink()
            self._written = path
            return True

        if not threads.run_within("files", _FILE_LIMIT, write):
            say(f"warning: cannot write the history of attempts to {path}.")

    def emit(self, kind: event.Kind, headline: str, **details: Sequence[str]) -> None:
        """Sends an event about the last attempt. It returns at once."""
        last = self.records[-1]
        news = event.make(
            kind,
            f"{headline} So far: {history_text.tally(self.records)}.",
            name=self._experiment,
            job=last.job or self._name,
            attempt=last.attempt,
            ranks=last.ranks,
            hosts=last.hosts,
            cause=last.cause or None,
            **details,
        )
        folder = self._folder or self._base / self._name

        def keep() -> None:
            store.JobFolder(folder.parent, folder.name).create()
            event.keep(news, folder)

        self._outbox.send(news, self._receivers, keep)
