"""The jobs of tests/nccl with two ranks, which share the one GPU."""

import os
import shutil
import stat
import subprocess

import pytest

from tests.jobs.harness import LIMIT, assert_survived
from tests.nccl import jobs as nccl

CYCLES_OF_A_HUNG_KERNEL = "6e10"  # 30 s at 2 GHz, and a minute at 1 GHz


@pytest.fixture
def run(jobs, card):
    def run(event, **settings):
        env = {"VICTIM_SHARES_ONE_GPU": "1", "VICTIM_HUNG_CYCLES": CYCLES_OF_A_HUNG_KERNEL}
        outcome = nccl.run(jobs, card, event, ranks=2, env=env, **settings)
        print(outcome.log[max(outcome.log.find("hvdsafe: ending"), 0) :][:3000])
        return outcome

    return run


@pytest.mark.parametrize(
    ("event", "settings"),
    [
        ("hung_kernel", {"ahead": 1000}),
        ("hung_kernel", {"first": "pytorch"}),
        ("loader", {}),
        ("loader", {"first": "pytorch"}),
        ("extra_collective", {}),
        ("other_size", {}),
        ("late_start", {"on": 0, "first": "pytorch"}),
        ("illegal_address", {}),
    ],
    ids=str,
)
def test_a_fault(run, event, settings):
    nccl.assert_right(run(event, **settings), event, settings.get("on", 1), ranks=2)


@pytest.mark.parametrize("event", ["evaluation", "sleeps_between_launches", "backlog", "captures"])
def test_a_healthy_job(run, jobs, event):
    assert_survived(run(event, on=0), jobs)


def test_a_real_dump_names_the_kernel(is_real, run):
    if not is_real:
        pytest.skip("needs hardware, since the simulator only copies dumps that a test has made")
    report = nccl.assert_right(run("hung_kernel", gpu_dump=True), "hung_kernel", ranks=2)
    assert "spin_kernel" in report["where"]
    dump = report["ranks"][1]["gpu_dump"]
    print(f"the dump has {os.stat(dump).st_size} bytes")
    assert stat.S_IMODE(os.stat(dump).st_mode) == 0o600
    if shutil.which("cuda-gdb"):
        command = ["cuda-gdb", "-nx", "-batch", "-ex", f"target cudacore {dump}", "-ex", "bt"]
        assert "spin_kernel" in subprocess.check_output(command, text=True, timeout=LIMIT)
