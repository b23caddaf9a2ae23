"""What hvdsafe costs a torch.distributed job, and the drills with and without it: python -m benchmarks.torchrun"""

import re
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.run import heading, result_of, row
from benchmarks.scorecard import CULPRIT, EVENTS, LIMIT, RANKS
from hvdsafe.drill.faults import FAULTS
from hvdsafe.drill.launch import Launch, local_torchrun

ROUNDS = 3


def run(event, is_plain):
    """The outcome, and the seconds from the event to torchrun's exit (None if it was not over in time)."""
    with tempfile.TemporaryDirectory() as folder:
        limits = {"timeout": LIMIT, "exit_timeout": LIMIT, "startup_timeout": LIMIT if event == "init_timeout" else 60}
        settings = {f"HVDSAFE_{name.upper()}": str(value) for name, value in {**limits, "dir": folder}.items()}
        program = ["-m", "hvdsafe.drill.job", event, "--backend=torch", f"--pause={3 * LIMIT}"]
        program = [*program, "--plain", f"--group-timeout={LIMIT}"] if is_plain else ["-m", "hvdsafe", "run", *program]
        with Launch([*local_torchrun(RANKS), sys.executable, *program], Path(folder), settings) as job:
            outcome = job.finish(60, grace=0)
    began = re.search(r"drill: .* at ([\d.]+)", outcome.log)
    return outcome, None if outcome.status is None else outcome.ended_on - float(began[1])


def cells(event, outcome, seconds):
    if event not in FAULTS:
        return ["survives" if outcome.status == 0 else "killed", "", ""]
    root_cause = re.search(r"Root Cause.*?rank +: (\d+)", outcome.log, re.S)
    named = "none" if root_cause is None else "the culprit" if int(root_cause[1]) == CULPRIT else "a waiting rank"
    if outcome.reports:
        named = "the culprit" if outcome.reports[0]["culprits"] == [CULPRIT] else "another"
    has_stack = f"in {FAULTS[event].act.__name__}" in outcome.log or "in block_for_ever" in outcome.log
    return ["never" if seconds is None else f"{seconds:.1f} s", named, "yes" if has_stack else "no"]


def drills():
    heading("drill", "hvdsafe: ends after", "rank named", "stack", "torchrun alone: ends after", "rank named", "stack")
    for event in EVENTS:
        name = event if event in FAULTS else "healthy: one rank computes"
        row(name, *(cell for is_plain in (False, True) for cell in cells(event, *run(event, is_plain))))


def overhead():
    heading("a step of DDP", "hvdsafe takes", "hooks", "threads", "monitor")
    for milliseconds in (10, 50):
        command = [*local_torchrun(2)[1:], sys.executable, "-m", "benchmarks.ddp_training", str(milliseconds)]
        rounds = sorted((result_of(*command) for _ in range(ROUNDS)), key=lambda found: sum(found["shares"].values()))
        totals, middle = [sum(found["shares"].values()) for found in rounds], rounds[ROUNDS // 2]
        total = f"{statistics.median(totals):.2%} of a core ({totals[0]:.2%} to {totals[-1]:.2%})"
        row(f"{1000 * middle['step_seconds']:.0f} ms", total, *(f"{share:.2%}" for share in middle["shares"].values()))


if __name__ == "__main__":
    for part in (overhead, drills):
        if sys.argv[1:] in ([], [part.__name__]):
            part()
