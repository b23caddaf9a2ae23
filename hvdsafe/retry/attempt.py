"""One run of the command that `hvdsafe retry` was given: passes on its log and our signals, and finds its report."""

from __future__ import annotations

import atexit
import json
import os
import re
import secrets
import signal
import subprocess
import time
from collections.abc import Sequence
from concurrent import futures
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from hvdsafe.errors import FileError, UsageError
from hvdsafe.jobdir import store
from hvdsafe.launchers.description import is_named
from hvdsafe.launchers.host_lists import MPI_LAUNCHERS
from hvdsafe.model.causes import Cause
from hvdsafe.options import Options, resolve
from hvdsafe.report.build import Report
from hvdsafe.retry import progress, protocol, restart_causes
from hvdsafe.retry.log_filter import LogFilter
from hvdsafe.util import debug, threads
from hvdsafe.util.linux import ASKED_TO_END, write_all
from hvdsafe.util.processes import kill_all, with_descendants
from hvdsafe.util.text import duration, say

_SLOW_READER = 60.0  # seconds; arbitrary
# torchrun and horovodrun exit with 1 whatever the ranks did, and srun with the signal by which it has ended the rest.
_LAUNCHERS_OWN_STATUSES = (1, 128 + signal.SIGTERM, 128 + signal.SIGKILL)
_REPORT_PATH = re.compile(rb"(?<=\s)/\S*/report\.txt")


class Ending(NamedTuple):
    status: int
    cause: str  # empty if the job has finished, or nothing tells
    report: Report | None
    folder: Path | None  # the report's
    files: progress.Files
    summary: str = ""
    was_told_to_stop: bool = False  # by its stop_signal


class Signals:
    """Passes our signals on to the running attempt. Between attempts, any of them ends retry."""

    def __init__(self) -> None:
        self.ending = 0  # the signal after which no attempt may start
        self._job: subprocess.Popen[bytes] | None = None
        self._ignored: set[int] = set()  # by whoever started us, such as nohup
        for number in (*ASKED_TO_END, signal.SIGUSR1, signal.SIGUSR2):
            if signal.signal(number, self._on_signal) is signal.SIG_IGN:
                self._ignored.add(number)

    def ignore_as_inherited(self) -> None:
        """Ignores the signals that were ignored before.

        It is for the job's process before its exec, which keeps an ignored signal and resets a handled one.
        """
        for number in self._ignored:
            signal.signal(number, signal.SIG_IGN)

    def pass_to(self, job: subprocess.Popen[bytes] | None) -> None:
        self._job = job
        if job is not None and self.ending:  # it came while the job was being started
            job.terminate()

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.ending and time.monotonic() < deadline:
            time.sleep(0.05)

    def _on_signal(self, number: int, _: object) -> None:
        if number not in self._ignored and (number in ASKED_TO_END or self._job is None):
            self.ending = number
        # A terminal sends Ctrl-C to the job itself.
        if self._job is not None and (number != signal.SIGINT or not os.isatty(0)):
            self._job.send_signal(number)


class Attempt:
    def __init__(self, command: Sequence[str], environment: dict[str, str], signals: Signals) -> None:
        self._signals = signals
        self._began_on = time.time()
        self._token = token = secrets.token_hex(8)
        self._mark = protocol.digest(token)  # its report has this
        self._files = progress.Files()
        self._verdict: dict[str, Any] = {}  # as the leader has told it
        self._status_of_a_stop = 0
        environment = {**environment, protocol.TOKEN_VARIABLE: token}
        self._report: Path | None = None
        self._quoted_reports: set[Path] = set()
        self._stranded: tuple[psutil.Process, float] | None = None  # the mpirun that lost a host, and when
        try:
            self._job = subprocess.Popen(
                command, env=environment, preexec_fn=signals.ignore_as_inherited, **_pipes_for_output()
            )
        except OSError as error:
            raise UsageError(f"Cannot start '{command[0]}': {error.strerror}.") from error
        signals.pass_to(self._job)
        self._writing_to: set[int] = set()
        self._streams = streams = {1: self._job.stdout, 2: self._job.stderr}
        self._copying = [
            threads.start("log", partial(self._copy_log, stream.fileno(), target))
            for target, stream in streams.items()
            if stream is not None
        ]

    def finish(self, grace: float) -> Ending:
        # The job's monitors limit this wait, except that mpirun waits for a lost host after its ranks have ended.
        while self._job.poll() is None:
            if self._stranded and time.monotonic() - self._stranded[1] > grace:
                mpirun, self._stranded = self._stranded[0], None
                if mpirun.is_running():
                    kill_all(with_descendants([mpirun.pid]))  # it ignores SIGTERM by now
                    say(f"killed mpirun, which still waited for the lost host {duration(grace)} after the report.")
            time.sleep(0.1)
        self._signals.pass_to(None)
        self._finish_copying()
        path, report, returncode = self._find_report(), None, self._job.returncode
        with debug.ignoring(FileError):
            report = None if path is None else store.read_report(path.with_suffix(".json"))
        status = 128 - returncode if returncode < 0 else returncode
        verdict, cause = report or self._verdict, restart_causes.cause_of(report, returncode)
        if status in _LAUNCHERS_OWN_STATUSES:
            status = verdict.get("exit_code") or self._status_of_a_stop or status
        if report is None and verdict and status:
            say("warning: cannot read the report from here, so no host is blamed. Set HVDSAFE_DIR to a shared folder.")
            cause = cause or verdict["cause"]
        folder, summary = path.parent if path and report else None, verdict.get("summary", "")
        return Ending(
            status, cause if status else "", report, folder, self._files, summary, bool(self._status_of_a_stop)
        )

    def _finish_copying(self) -> None:
        """Waits for a slow reader of the log, and has `cat` go on for a process that the job has left running."""
        deadline = time.monotonic() + _SLOW_READER
        while futures.wait(self._copying, 3.0).not_done and self._writing_to and time.monotonic() < deadline:
            pass
        if not all(copying.done() for copying in self._copying):
            for target, stream in self._streams.items():
                if stream is not None:
                    atexit.register(subprocess.Popen, ["cat"], stdin=stream, stdout=target, stderr=subprocess.DEVNULL)

    def _copy_log(self, source: int, target: int) -> None:
        log_filter, unfinished = LogFilter(self._token), b""
        for chunk in iter(partial(os.read, source, 1 << 16), b""):
            text, messages = log_filter.feed(chunk)
            for message in messages:
                with debug.ignoring(ValueError, KeyError, TypeError):  # other output may have been mixed in
                    self._take_message(message)
            lines, _, unfinished = (unfinished[-4096:] + text).rpartition(b"\n")
            if b"/report.txt" in lines:
                self._quoted_reports.update(Path(os.fsdecode(path)) for path in _REPORT_PATH.findall(lines))
            self._writing_to.add(target)
            with debug.ignoring(OSError):  # with the log gone, the job must still be able to write
                write_all(target, text)
            self._writing_to.discard(target)
        with debug.ignoring(OSError):
            write_all(target, log_filter.held)

    def _take_message(self, message: str) -> None:
        if message.startswith(protocol.STOPPING):
            self._status_of_a_stop = int(message[len(protocol.STOPPING) :])
            return
        if not message.startswith("{"):
            self._files.add(*message.split())
            return
        verdict = self._verdict = json.loads(message)
        self._report = Path(verdict["report"]) if verdict["report"] else None
        # Chosen now: by the end of the grace, a script around it may have started a healthy one.
        mpirun = _only_mpi_launcher(self._job.pid) if verdict["cause"] == Cause.UNREACHABLE.value else None
        if mpirun:
            self._stranded = mpirun, time.monotonic() + verdict.get("seconds_left", 0.0)  # a rescue comes first

    def _find_report(self) -> Path | None:
        if self._report is not None:
            return self._report
        # The launcher may keep the log or our token to itself, and other jobs may report to the same folder.
        candidates = {*self._quoted_reports, *Path(Options(**resolve({})).dir).glob("*/report.txt")}
        own = {path.resolve() for path in candidates if self._is_own(path)}
        return own.pop() if len(own) == 1 else None

    def _is_own(self, path: Path) -> bool:
        with debug.ignoring(OSError, ValueError, FileError):
            if path.stat().st_mtime >= self._began_on:
                mark = store.read_report(path.with_suffix(".json")).get("retry_mark")
                return bool(mark == self._mark) if mark else path in self._quoted_reports
        return False


def _pipes_for_output() -> dict[str, Any]:
    """Returns Popen's arguments. A script in the command may send stderr to stdout, so that is read too."""
    if os.isatty(1):  # progress bars and colours depend on it
        return {"stderr": subprocess.PIPE}
    # After 2>&1 both take the same way, or their lines would overtake each other.
    is_one_log = os.path.samestat(os.fstat(1), os.fstat(2))
    return {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT if is_one_log else subprocess.PIPE}


def _only_mpi_launcher(pid: int) -> psutil.Process | None:
    """Returns None if there are several, since the log does not say which of them has lost a host."""
    parents = {}
    for process in with_descendants([pid]):
        with debug.ignoring(psutil.Error):
            if is_named(process.name(), MPI_LAUNCHERS):
                parents[process] = process.parents()
    outermost = [process for process, above in parents.items() if parents.keys().isdisjoint(above)]
    return outermost[0] if len(outermost) == 1 else None
