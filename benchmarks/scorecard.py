"""The drills under hvdsafe and under Horovod's own stall shutdown, at the same limit."""

import re
import sys
import tempfile
from pathlib import Path

from hvdsafe.drill.faults import FAULTS
from hvdsafe.drill.launch import Launch, local_launcher

LIMIT, RANKS, CULPRIT = 3, 3, 2
# Not `mismatch` and `requested`, whose drills call hvdsafe, nor `late`, which has a limit of its own.
EVENTS = (
    "stuck",
    "gil",
    "input_stall",
    "frozen",
    "exception",
    "crash",
    "early_exit",
    "init_timeout",
    "exit_timeout",
    "compute",
)
# The peer at its best: it checks every second.
HOROVOD = {"HOROVOD_STALL_CHECK_TIME_SECONDS": "1", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": str(LIMIT)}


def run(event, is_plain):
    """The outcome, and the seconds from the event to the launcher's exit (None if it was not over in time)."""
    with tempfile.TemporaryDirectory() as folder:
        limits = {"timeout": LIMIT, "exit_timeout": LIMIT, "startup_timeout": LIMIT if event == "init_timeout" else 60}
        words = (
            ["--plain"] if is_plain else [f"--option={key}={value}" for key, value in {**limits, "dir": folder}.items()]
        )
        command = [
            *local_launcher(RANKS),
            sys.executable,
            "-m",
            "hvdsafe.drill.job",
            event,
            f"--pause={3 * LIMIT}",
            *words,
        ]
        with Launch(command, Path(folder), HOROVOD if is_plain else {}) as job:
            outcome = job.finish(8 + 5 * LIMIT, grace=0)
    began = re.search(r"drill: .* at ([\d.]+)", outcome.log)
    return outcome, None if outcome.status is None else outcome.ended_on - float(began[1])


def cells(event, outcome, seconds):
    if event not in FAULTS:
        return ["survives" if outcome.status == 0 else "killed", "", ""]
    if outcome.reports:
        is_named = outcome.reports[0]["culprits"] == [CULPRIT]
    else:  # by Horovod's warning, or by mpirun's word on the first rank to fail
        is_named = bool(
            re.search(rf"^{CULPRIT}!?: \[|,{CULPRIT}\]\s+Exit code|process rank {CULPRIT} ", outcome.log, re.M)
        )
    has_stack = f"in {FAULTS[event].act.__name__}" in outcome.log or "in block_for_ever" in outcome.log
    return [
        "never" if seconds is None else f"{seconds:.1f} s",
        "yes" if is_named else "no",
        "yes" if has_stack else "no",
    ]


def rows():
    for event in EVENTS:
        name = event if event in FAULTS else "healthy: one rank computes"
        yield [name, *cells(event, *run(event, is_plain=False)), *cells(event, *run(event, is_plain=True))]
