"""Under NCCL on the simulator, what a step costs and which rank is named: python -m benchmarks.nccl [PART]"""

import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.run import heading, result_of, row
from hvdsafe.drill.launch import beside_python, local_torchrun
from tests.jobs.harness import LIMIT, Jobs
from tests.nccl import jobs as nccl
from tests.simulator import build

EVENTS = ("hung_kernel", "loader", "extra_collective", "other_size", "other_order", "silent_network", "network_error")


def overhead():
    heading("a step of DDP with two collectives", "without the hooks", "the hooks add")
    with tempfile.TemporaryDirectory() as folder:
        variables = [f"{name}={value}" for name, value in build.environment(Path(folder)).items()]
        command = [*local_torchrun(1)[1:], "env", *variables, sys.executable, "-m", "benchmarks.nccl_training"]
        for kind in ("plain", "graphs"):
            pairs = result_of(*command, kind)
            low, middle, high = statistics.quantiles(1e6 * (protected - plain) for plain, protected in pairs)
            usual = 1e6 * statistics.median(plain for plain, _ in pairs)
            row(kind, f"{usual:.0f} us", f"{middle:.0f} us ({low:.0f} to {high:.0f})")


def run(event, folder, **settings):
    (folder / "gpus").mkdir(parents=True)
    return nccl.run(Jobs(folder), build.environment(folder / "gpus"), event, **settings)


def named_by_torchfrtrace(folder):
    command = [beside_python("torchfrtrace"), "--prefix", "dump_", folder]
    analysis = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT)
    if analysis.returncode:
        return f"fails, with the dumps of {len(list(folder.glob('dump_*')))} ranks"
    named = re.findall(r"Culprit rank (\d+)|Missing ranks: \{([\d, ]+)\}", analysis.stderr)
    return f"rank {''.join(named[0])}" if named else "none"


def faults():
    heading("fault on rank 1 of 3", "hvdsafe", "torchrun's root cause", "torchfrtrace")
    for event in EVENTS:
        with tempfile.TemporaryDirectory() as name:
            (report,) = run(event, Path(name, "protected")).reports
            # With the time for its dumps that PyTorch gives itself by default.
            patient = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "15000"}
            plain = run(event, Path(name, "plain"), bare=True, first="pytorch", env=patient)
            root_cause = re.search(r"Root Cause.*?rank +: (\d+)", plain.log, re.S)
            ours = ", ".join([f"`{report['cause']}`", *(f"rank {rank}" for rank in report["culprits"])])
            row(
                event,
                ours,
                f"rank {root_cause[1]}" if root_cause else "none",
                named_by_torchfrtrace(Path(name, "plain")),
            )


if __name__ == "__main__":
    for part in (overhead, faults):
        if sys.argv[1:] in ([], [part.__name__]):
            part()
