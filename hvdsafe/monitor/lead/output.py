"""The leader's way to the log, the job's folder and events' receivers. Any can hang, so each call has a thread."""

from __future__ import annotations

import time
from concurrent import futures
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Callable, TypeVar

from hvdsafe.events import event
from hvdsafe.events.outbox import Outbox
from hvdsafe.jobdir import requests, snapshots, store
from hvdsafe.jobdir.requests import Request
from hvdsafe.jobdir.snapshots import Snapshots
from hvdsafe.metrics.feed import Feed
from hvdsafe.metrics.figures import Figures
from hvdsafe.model.messages import WrapUp
from hvdsafe.monitor.assignment import CurrentAssignment
from hvdsafe.report import render
from hvdsafe.report.build import Report
from hvdsafe.retry import protocol
from hvdsafe.util import linux, text, threads

T = TypeVar("T")
# A progress bar leaves its line open. It may be that of any rank, and on stdout, so there is no way to tell.
_FRESH_LINE = "\n"


class Output:
    def __init__(
        self, assignment: CurrentAssignment, pending_requests: Callable[[], list[Request]], on_done: Callable[[], None]
    ) -> None:
        self._assignment, self._on_done = assignment, on_done
        self.pending_requests = pending_requests
        self._began_on = time.time()
        self._metrics: Feed | None = None
        self._outbox = Outbox(file_limit=1.0)
        self._folders_with_events: dict[str, store.JobFolder] = {}

    def _start(self, work: Callable[[], T]) -> Future[T]:
        future = threads.start("files", work)
        future.add_done_callback(lambda _: self._on_done())
        return future

    def say(self, message: str) -> Future[None]:
        return self._start(lambda: text.say(message))

    def warn(self, message: str) -> Future[None]:
        return self._start(lambda: _write(f"{_FRESH_LINE}hvdsafe: warning: {text.printable(message)}\n"))

    def read_snapshots(self, now: float) -> Future[Snapshots]:
        assignment = self._assignment()
        since = time.time() - 3 * assignment.unlinked_period - 30
        return self._start(lambda: snapshots.read(assignment.folder.path, now, since))

    def time_of_report(self) -> Future[float]:
        """Returns when the folder's report was written; 0 if there is none."""
        path = self._assignment().folder.path / store.REPORT
        return self._start(lambda: path.stat().st_mtime if path.exists() else 0.0)

    def wrap_up_for_report(self) -> Future[WrapUp | None]:
        """Returns the order that goes with the report of another monitor.

        None if the report is that of an earlier launch.
        """
        folder, seconds = self._assignment().folder.path, self._assignment().options.callback_timeout

        def read() -> WrapUp | None:
            if (folder / store.REPORT).stat().st_mtime < self._began_on:
                return None
            report = store.read_report(folder / store.REPORT)
            path = str(folder / store.REPORT_TEXT)
            culprits, headline = tuple(report["culprits"]), render.in_short(report, path)
            return WrapUp(report["cause"], culprits, report["summary"], path, seconds, headline)

        return self._start(read)

    def report_has_rescue(self) -> Future[bool]:
        return self._start(lambda: "rescue" in store.read_report(self._assignment().folder.path / store.REPORT))

    def claim(self) -> Future[bool]:
        return self._start(lambda: self._assignment().folder.claim(self._began_on - 60))

    def save(self, report: Report) -> Future[str | None]:
        """Gives the path of report.txt."""

        def write() -> str | None:
            path = self._assignment().folder.save(report, render.in_full(report))
            return None if path is None else str(path)

        return self._start(write)

    def rewrite(self, report: Report, path: str) -> Future[None]:
        """`path` is what `save` gave."""
        return self._start(lambda: store.write_report(Path(path).parent, report, render.in_full(report)))

    def print(self, report: Report, path: str | None, rescue_seconds: float) -> Future[None]:
        """`rescue_seconds` is how long a rescue may follow, in which `hvdsafe retry` must not kill the launcher."""
        last_line = _line_for_retry(report, path, rescue_seconds)
        return self._start(lambda: _write(_FRESH_LINE + render.for_log(report, path) + last_line))

    def print_rescue(self, report: Report, path: str | None) -> Future[None]:
        line = text.printable(f"hvdsafe: rescue: {report['rescue']['text']}.")
        return self._start(lambda: _write(f"{line}\n{_line_for_retry(report, path, 0.0)}"))

    def emit(self, news: event.JobEvent) -> Future[None]:
        """Sends an event. The future is done when all receivers have taken it or had their time."""
        folder, receivers = self._assignment().folder, self._assignment().receivers
        if news["event"] != event.Kind.FINISHED.value:  # a job of which that is all the news leaves no folder
            self._folders_with_events[folder.name] = folder

        def keep() -> None:
            if folder.name in self._folders_with_events:
                folder.create()
                event.keep(news, folder.path)

        sending = self._outbox.send(news, receivers, keep)
        sending.add_done_callback(lambda _: self._on_done())
        return sending

    def show_metrics(self, figures: Figures) -> None:
        self._metrics = self._metrics or Feed(self._assignment().folder_name, self._assignment().options)
        self._metrics.show(figures)

    def close(self, has_ended_well: bool) -> None:
        # A job that ends well leaves nothing behind, unless its user has asked for events.
        options = self._assignment().options
        if self._metrics is not None:
            self._metrics.close()
        futures.wait(self._outbox.pending, self._assignment().receivers.longest_delivery)
        if self._folders_with_events and has_ended_well and not (options.notify or options.notify_command):
            threads.run_within("files", 2.0, self._remove_events)

    def _remove_events(self) -> None:
        for folder in self._folders_with_events.values():
            if not (folder.path / store.REPORT).exists():
                (folder.path / event.FILE).unlink()
                folder.remove_if_empty()

    def reply(self, request: Request, answer: dict[str, Any]) -> Future[None]:
        return self._start(lambda: requests.reply(self._assignment().folder.path, request, answer))


def _write(lines: str) -> None:
    linux.write_all(2, lines.encode(errors="backslashreplace"))


def _line_for_retry(report: Report, path: str | None, seconds_left: float) -> str:
    return protocol.verdict_line(report, path, seconds_left) if report["action"] == "abort" else ""
