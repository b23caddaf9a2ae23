"""`hvdsafe abort`: has a running job end itself, and shows its report."""

from __future__ import annotations

import argparse
import json
import os
import time
from pathlib import Path

from hvdsafe.cli import jobs
from hvdsafe.errors import FileError
from hvdsafe.jobdir import store
from hvdsafe.jobdir.requests import Kind
from hvdsafe.report import render
from hvdsafe.report.build import Report
from hvdsafe.util import debug

_REPORT_LIMIT = 120.0  # stacks and a GPU's dump take up to a minute


def main(given: argparse.Namespace) -> int:
    folder = jobs.find(given.job, may_guess=False)
    jobs.ask(folder, Kind.ABORT)
    report = _await_report(folder)
    if report is None:
        raise FileError(f"Job {folder.name} has taken the order, but no report has come. See the job's log.")
    if given.json:
        print(json.dumps(report))
    else:
        print(*render.headline(report), "", f"Full report: {folder / store.REPORT_TEXT}", sep="\n")
    return 0


def _await_report(folder: Path) -> Report | None:
    deadline = time.monotonic() + _REPORT_LIMIT
    while time.monotonic() < deadline:
        with debug.ignoring(OSError, FileError):
            # Listed, since NFS remembers that a file was missing. Under action="warn" there may be an earlier report.
            report = store.read_report(folder / store.REPORT) if store.REPORT in os.listdir(folder) else {}
            if report.get("action") == "abort":
                return report
        time.sleep(0.2)
    return None
