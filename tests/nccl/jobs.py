"""Runs victims/nccl.py, and knows the right verdict on each of its faults. The soak and tests/gpu use this too."""

import os

from tests.jobs.harness import LIMIT, ROOT, assert_ended, victim

CAUSES = {
    "hung_kernel": "gpu_hang",
    "loader": "input_stall",
    "stuck": "stuck",
    "extra_collective": "mismatch",
    "other_size": "mismatch",
    "other_dtype": "mismatch",
    "other_order": "mismatch",
    "silent_network": "network",
    "network_error": "network",
    "late_start": "stuck",
    "hung_creation": "stuck",
    "hung_destruction": "exit_timeout",
    "illegal_address": "gpu_error",
    "lost_gpu": "gpu_error",
}
HEALTHY = ("nothing", "host_work", "evaluation", "sleeps_between_launches", "backlog", "captures")
TIMEOUT = 3
GROUP_TIMEOUT = 4  # too short for hvdsafe, at its default pace, to end the job ahead of it
DROP_THE_GPU = "without that GPU"


def start(jobs, gpus, event, on=1, style="ddp", ahead=1, company="", first="hvdsafe", env=None, bare=False, **settings):
    """`gpus` are the simulator's variables, and `first` is whose limit is the shorter one."""
    variables = {
        "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]),
        "VICTIM_PAUSE": str(3 * TIMEOUT),
        "VICTIM_HUNG_CYCLES": "1e13",
        "VICTIM_GROUP_TIMEOUT": str(GROUP_TIMEOUT if first == "pytorch" else 600),
        # PyTorch's own dump: its place, and how long it waits for it.
        "TORCH_FR_DUMP_TEMP_FILE": str(jobs.folder / "dump_"),
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "300",
        **gpus,
        **(env or {}),
    }
    limits = {"timeout": TIMEOUT, "exit_timeout": 3 * TIMEOUT, "startup_timeout": 15 if event == "late_start" else 300}
    if first == "pytorch":
        limits = {"exit_timeout": 3 * TIMEOUT, "timeout": 30 if event == "hung_creation" else None}
    program = [*([] if bare else ["-m", "hvdsafe", "run"]), *victim("nccl.trains", event, on, style, ahead, company)]
    return jobs.launch(*program, on="distributed", env=variables, **{"ranks": 3, **limits, **settings})


def run(jobs, gpus, event, **settings):
    with start(jobs, gpus, event, **settings) as job:
        return job.finish(LIMIT, grace=15)


def culprits_of(event, on, ranks=3):
    is_tie = CAUSES[event] == "mismatch" and ranks == 2
    return [] if CAUSES[event] == "network" or is_tie else [on]


def assert_right(outcome, event, on=1, ranks=3):
    report = assert_ended(outcome, CAUSES[event], culprits_of(event, on, ranks), status=1)
    assert event == "hung_kernel" or DROP_THE_GPU not in report["next"], outcome.log
    return report
