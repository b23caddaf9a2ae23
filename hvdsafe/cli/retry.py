"""`hvdsafe retry`: starts a job again after a failure that a fresh start may cure."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import signal
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from hvdsafe import threads
from hvdsafe.cli import jobs
from hvdsafe.errors import FileError, UsageError
from hvdsafe.monitor.stderr_tap import write_all
from hvdsafe.report import store
from hvdsafe.report.build import Report
from hvdsafe.text import say

CURABLE = ("gpu_hang", "gpu_error", "stuck", "input_stall", "frozen", "late", "unreachable", "init_timeout", "unknown")
_REPORT_LINE = re.compile(rb"Full report: (/[^\r\n]*report\.txt)")
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Failure(NamedTuple):
    """Equal failures mean that an attempt got no further than the one before."""

    cause: str
    step: int
    notes: frozenset[str]

    @classmethod
    def of(cls, report: Report) -> Failure:
        blamed = [entry for entry in report["ranks"] if entry["rank"] in report["culprits"]] or report["ranks"]
        return cls(
            report["cause"], min(entry["step"] for entry in blamed), frozenset(e.get("notes", "") for e in blamed)
        )


def reason_to_stop(report: Report | None, earlier: Failure | None) -> str:
    if report is None:
        return "the job failed without a report"
    if report["cause"] not in CURABLE or report.get("action") != "abort":
        return f"a fresh start does not cure '{report['cause']}'"
    return "the same failure came again at the same step" if Failure.of(report) == earlier else ""


def main(given: argparse.Namespace) -> int:
    if not given.launch:
        raise UsageError("Give the job's command after --, as in: hvdsafe retry -n 3 -- mpirun -np 4 python train.py")
    earlier, hosts, status = None, set[str](), 0
    for attempt in range(1, given.attempts + 1):
        environment = {**os.environ, "HVDSAFE_ATTEMPT": str(attempt), "HVDSAFE_BLAMED_HOSTS": ",".join(sorted(hosts))}
        status, report, was_interrupted = _attempt(given.launch, environment)
        if status == 0 or was_interrupted:
            return status
        if reason := reason_to_stop(report, earlier) or (
            "that was the last attempt" if attempt == given.attempts else ""
        ):
            say(f"not starting the job again: {reason}.")
            break
        assert report is not None
        earlier = Failure.of(report)
        hosts |= {entry["host"] for entry in report["ranks"] if entry["rank"] in report["culprits"] and entry["host"]}
        say(f"starting attempt {attempt + 1} of {given.attempts} after '{report['cause']}'.")
    return status


def _attempt(command: list[str], environment: dict[str, str]) -> tuple[int, Report | None, bool]:
    began, named, received = time.time(), list[Path](), list[int]()
    try:
        job = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE)
    except OSError as error:
        raise UsageError(f"Cannot start '{command[0]}': {error.strerror}.") from error

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        if number != signal.SIGINT or not os.isatty(0):  # a terminal sends Ctrl-C to the job itself
            job.send_signal(number)

    def copy_log() -> None:
        assert job.stderr is not None
        recent = b""
        while chunk := os.read(job.stderr.fileno(), 1 << 16):
            write_all(2, chunk)
            recent = recent[-4096:] + chunk
            named.extend(Path(os.fsdecode(path)).with_suffix(".json") for path in _REPORT_LINE.findall(recent))

    for number in _PASSED_ON:
        signal.signal(number, pass_on)
    copying = threads.start("log", copy_log)
    status = job.wait()  # the job's monitors limit this wait
    threads.finishes(copying, 3.0)
    report = None
    with contextlib.suppress(OSError, FileError):
        # If the launcher keeps the log to itself, the report is still in the usual place.
        fresh = [path for path in jobs.default_base().glob(f"*/{store.REPORT}") if path.stat().st_mtime >= began]
        if paths := named or (fresh if len(fresh) == 1 else []):
            report = store.read_report(paths[-1])
    return 128 - status if status < 0 else status, report, bool(set(received) & set(_PASSED_ON[:3]))
