"""`hvdsafe retry`: starts a job again after a failure that a fresh start may cure."""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from hvdsafe.errors import UsageError
from hvdsafe.events.event import Kind
from hvdsafe.launchers import launcher
from hvdsafe.launchers.description import FailureNote
from hvdsafe.model.causes import Cause
from hvdsafe.options import Options, resolve
from hvdsafe.retry import briefing, progress, protocol, restart_causes, spare_hosts
from hvdsafe.retry.attempt import Attempt, Ending, Signals
from hvdsafe.retry.history import AttemptRecord
from hvdsafe.retry.journal import Journal
from hvdsafe.util import debug
from hvdsafe.util.text import duration, printable, say

TOTAL = 100
LONGEST_PAUSE = 300.0


def without_progress(records: Sequence[AttemptRecord]) -> int:
    """Returns the attempts that count against -n: the last one that got further, and those after it."""
    return len(records) - max((index for index, record in enumerate(records) if record.progress), default=0)


def reason_to_stop(records: Sequence[AttemptRecord], causes: Collection[str], attempts: int, total: int) -> str:
    cause = records[-1].cause
    if not cause:
        return "the job failed without a report"
    if cause not in causes:
        return f"'{cause}' is not among the causes of --on"
    if without_progress(records) >= attempts:
        return "that was the last attempt" + (f" of {attempts} that showed no progress" if attempts > 1 else "")
    return f"that was the last of {total} attempts in all (--total)" if len(records) >= total else ""


def pause_after(records: Sequence[AttemptRecord], first: float) -> float:
    doublings = min(without_progress(records) - 1, 32)
    return min(first * 2.0**doublings, max(first, LONGEST_PAUSE))


def blamed_hosts(records: Sequence[AttemptRecord]) -> list[str]:
    """Returns those to leave out: the evidence points to them, or they were blamed more than once.

    The worst come first: those that were lost, then by how often and how lately they were blamed.
    """
    lost = {host for record in records if record.cause == Cause.UNREACHABLE.value for host in record.hosts}
    counts = Counter(host for record in reversed(records) for host in record.hosts)
    faulty = {host for record in records if record.points_to_hosts for host in record.hosts}
    return sorted(
        (host for host in counts if host in faulty or counts[host] > 1),
        key=lambda host: (host not in lost, -counts[host]),
    )


def main(given: argparse.Namespace) -> int:
    if not given.launch:
        raise UsageError("Give the job's command after --, as in: hvdsafe retry -n 3 -- mpirun -np 4 python train.py")
    try:
        causes = restart_causes.parse(",".join(given.on or ["default"]))
    except ValueError as error:
        raise UsageError(f"Bad value for --on: {error}") from None
    journal, signals = Journal(Options(**resolve({}))), Signals()
    with tempfile.TemporaryDirectory(prefix="hvdsafe-retry-") as scratch, briefing.private_folder() as private:
        status = _Retry(given, causes, journal, signals, Path(scratch, "hosts"), private).run()
    while journal.is_sending and not signals.ending:  # each delivery has its limit
        time.sleep(0.05)
    return status


class _Retry:
    def __init__(
        self,
        given: argparse.Namespace,
        causes: Collection[str],
        journal: Journal,
        signals: Signals,
        host_file: Path,
        private: Path,
    ) -> None:
        self._given, self._causes, self._journal, self._signals = given, causes, journal, signals
        self._host_file, self._private = host_file, private
        self._records = journal.records
        self._progress = progress.Progress()
        self._plan = spare_hosts.Plan(given.launch)
        self._most_on_a_host = 1

    def run(self) -> int:
        total = self._given.total or max(TOTAL, self._given.attempts)
        while True:
            ending = self._run_attempt()
            status, is_interrupted = ending.status, self._signals.ending or ending.was_told_to_stop
            if status == 0 or is_interrupted:
                if len(self._records) > 1:
                    self._journal.save("interrupted" if is_interrupted else "finished")
                return status
            reason = reason_to_stop(self._records, self._causes, self._given.attempts, total)
            if reason:
                self._journal.save("gave_up", reason)
                self._announce(Kind.GIVE_UP, f"not starting the job again: {reason}.")
                self._tell_launcher(reason)
                return status
            self._prepare_restart()
            if self._signals.ending:
                self._journal.save("interrupted")
                say("not starting the job again: a signal came during the pause.")
                return 128 + self._signals.ending

    def _run_attempt(self) -> Ending:
        began_on, began_at = time.strftime("%Y-%m-%dT%H:%M:%S%z"), time.monotonic()
        ending = Attempt(self._plan.command, self._environment(), self._signals).finish(self._given.grace)
        self._journal.add(self._record(ending, began_on, time.monotonic() - began_at), ending.folder)
        self._journal.take_briefing(briefing.read(self._private))
        on_hosts = Counter(entry["host"] for entry in (ending.report or {}).get("ranks", ()) if entry["host"])
        self._most_on_a_host = max([self._most_on_a_host, *on_hosts.values()])
        return ending

    def _tell_launcher(self, reason: str) -> None:
        text = printable(f"hvdsafe gave up: {reason}. {self._records[-1].summary}".rstrip())
        with debug.ignoring(OSError):
            launcher.note_failure(FailureNote(text, text, time.time()))

    def _environment(self) -> dict[str, str]:
        own = {
            "HVDSAFE_ATTEMPT": str(len(self._records) + 1),
            "HVDSAFE_BLAMED_HOSTS": ",".join(sorted(blamed_hosts(self._records))),
        }
        carried = {protocol.CARRIERS[name]: value for name, value in own.items()}
        carried[protocol.SAVED_VARIABLE] = ",".join(self._progress.awaited_series)
        carried[briefing.FOLDER_VARIABLE] = str(self._private)
        return {**os.environ, **own, **{name: value for name, value in carried.items() if value}}

    def _record(self, ending: Ending, began_on: str, seconds: float) -> AttemptRecord:
        report = ending.report or {}
        culprits = [entry for entry in report.get("ranks", ()) if entry["rank"] in report["culprits"]]
        notes, rescue = progress.furthest_notes(ending.report), report.get("rescue") or {}
        return AttemptRecord(
            attempt=len(self._records) + 1,
            time=began_on,
            seconds=round(seconds, 1),
            status=ending.status,
            cause=ending.cause,
            job=report.get("job", ""),
            summary=ending.summary,
            ranks=tuple(report.get("culprits", ())),
            hosts=tuple(sorted({entry["host"] for entry in culprits if entry["host"]})),
            notes=notes,
            rescued_by=rescue.get("rank") if rescue.get("outcome") == "saved" else None,
            progress=self._progress.add_attempt(notes, ending.files),
            left_out=tuple(self._plan.left_out),
            points_to_hosts=bool(report) and restart_causes.points_to_hosts(report),
        )

    def _prepare_restart(self) -> None:
        last, blamed = self._records[-1], blamed_hosts(self._records)
        self._plan = spare_hosts.plan(self._given.launch, blamed, self._most_on_a_host, self._host_file)
        self._journal.save("restarted")
        if self._signals.ending:
            return
        if last.progress:
            say(f"attempt {last.attempt} has advanced, since {last.progress}. Earlier attempts no longer count.")
        for sentence in self._plan.kept:
            say(f"{sentence}.")
        pause = pause_after(self._records, self._given.pause)
        allowed = last.attempt - without_progress(self._records) + self._given.attempts
        headline = f"starting attempt {last.attempt + 1} of {allowed} after '{last.cause}'"
        headline += f", in {duration(pause)}" if pause else ""
        headline += f", without {', '.join(self._plan.left_out)}" if self._plan.left_out else ""
        self._announce(Kind.RESTART, f"{headline}.", left_out=list(self._plan.left_out))
        self._signals.wait(pause)

    def _announce(self, kind: Kind, headline: str, **details: Sequence[str]) -> None:
        say(headline)
        self._journal.emit(kind, headline, **details)
