"""PyTorch's own NCCL backend on the simulator, with three ranks under torchrun."""

import json
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hvdsafe.drill.launch import local_torchrun
from tests.jobs.harness import LIMIT, ROOT, assert_ended, assert_survived, victim
from tests.nccl import jobs as nccl
from tests.standins import build as standins

slow = pytest.mark.slow
either_first = pytest.mark.parametrize("first", ["hvdsafe", "pytorch"])
slowly_either_first = pytest.mark.parametrize("first", ["hvdsafe", pytest.param("pytorch", marks=slow)])


@pytest.fixture
def run(jobs, gpus):
    return lambda event, **settings: nccl.run(jobs, gpus, event, **settings)


def line_of(text):
    lines = (ROOT / "tests/victims/nccl.py").read_text().splitlines()
    return f"nccl.py:{next(number for number, line in enumerate(lines, 1) if text in line)}"


@either_first
def test_a_hung_kernel_while_the_program_has_run_ahead(run, first):
    outcome = run("hung_kernel", ahead=1000, first=first)
    report = nccl.assert_right(outcome, "hung_kernel")
    finished, following = re.findall(r"all_reduce of float32\[8192\] \(collective (\d+) ", report["why"])
    assert int(following) == int(finished) + 1 < max(report["ranks"][1]["collectives_begun"].values(), default=1e9)
    assert f"at {line_of('.backward()')}; ranks 0,2 only wait" in report["why"] and nccl.DROP_THE_GPU in report["next"]
    assert ("timeout passed" in report["why"]) == (first == "pytorch")
    folder = Path(report["ranks"][1]["backend_records"])
    assert all(pickle.loads((folder / f"rank_{rank}").read_bytes())["entries"] for rank in range(3))


def test_torchfrtrace_reads_the_recorders(run):
    command = Path(sys.executable).with_name("torchfrtrace")
    if subprocess.run([command, "--help"], capture_output=True, timeout=LIMIT).returncode:
        pytest.skip("this PyTorch's wheel lacks the code of torchfrtrace")
    outcome = run("other_size")
    folder = nccl.assert_right(outcome, "other_size")["ranks"][1]["backend_records"]
    assert f"torchfrtrace {folder}" in outcome.log
    analysis = subprocess.run([command, folder], capture_output=True, text=True, timeout=LIMIT)
    assert "Culprit rank 1" in analysis.stderr, analysis


@either_first
def test_a_hung_loader_blames_no_gpu(run, first):
    report = nccl.assert_right(run("loader", first=first), "loader")
    assert "block_for_ever" in report["where"]


@slow
@pytest.mark.parametrize(
    "env",
    [
        {"TORCH_NCCL_BLOCKING_WAIT": "1"},
        {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"},
        {"TORCH_NCCL_ENABLE_TIMING": "0"},
        {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0"},
    ],
    ids=str,
)
def test_without_the_evidence_no_healthy_gpu_is_blamed(jobs, gpus, run, env):
    nccl.assert_right(run("loader", env=env), "loader")
    shutil.rmtree(jobs.reports)
    (report,) = run("hung_kernel", env=env).reports
    assert (report["cause"], report["culprits"]) in (("unknown", []), ("gpu_hang", [1]))


@slowly_either_first
@pytest.mark.parametrize(
    ("event", "odd", "usual"),
    [
        ("extra_collective", "broadcast of float32[3]", "all_reduce of float32[8192]"),
        pytest.param("other_size", "all_reduce of float32[5]", "all_reduce of float32[2]", marks=slow),
        ("other_dtype", "all_reduce of float64[2]", "all_reduce of float32[2]"),
        ("other_order", "of group 1 ", "of the default group"),
    ],
)
def test_a_mismatch_shows_both_calls(run, event, odd, usual, first):
    majority, minority = nccl.assert_right(run(event, ahead=3, first=first), event)["why"].split(", but rank 1 ")
    assert usual in majority and odd in minority and " at nccl.py:" in majority
    assert line_of("dist.broadcast(" if event == "extra_collective" else "# the loss") in minority


@slowly_either_first
@pytest.mark.parametrize("event", ["silent_network", "network_error"])
def test_the_network(run, event, first):
    report = nccl.assert_right(run(event, first=first), event)
    assert report["suspects"] == [0, 1, 2] and report["ranks"][0]["host"] in report["who"]
    assert re.search(
        r"rank 1 saw .*network error" if event == "network_error" else "of the default group", report["why"]
    )


@slow
def test_retry_restarts_after_a_network_error_and_leaves_no_host_out(jobs, gpus):
    job = [
        *local_torchrun(3),
        sys.executable,
        "-m",
        "hvdsafe",
        "run",
        *victim("nccl.trains", "network_error", 1, "ddp", 1),
    ]
    env = {
        **gpus,
        "VICTIM_HUNG_CYCLES": "0",
        "TORCH_FR_DUMP_TEMP_FILE": "dump_",
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "300",
    }
    outcome = jobs.run_program("-m", "hvdsafe", "retry", "--total=2", "--", *job, launcher=[], env=env, timeout=30)
    assert [report["cause"] for report in outcome.reports] == ["network", "network"], outcome.log
    (history,) = jobs.reports.rglob("retry-*.json")
    assert [attempt["hosts"] for attempt in json.loads(history.read_text())["attempts"]] == [[], []]


@pytest.mark.parametrize("first", [pytest.param("hvdsafe", marks=slow), "pytorch"])
def test_rank_0_is_late_for_the_first_collective(run, first):
    assert "block_for_ever" in nccl.assert_right(run("late_start", on=0, first=first), "late_start", on=0)["where"]


@slowly_either_first
@pytest.mark.parametrize("event", ["hung_creation", "hung_destruction", "lost_gpu"])
def test_a_fault_in_the_driver(run, event, first):
    report = nccl.assert_right(run(event, first=first), event)
    assert "lost to the driver" in report["next"] if event == "lost_gpu" else "waiting in cuMem" in report["where"]


@pytest.mark.parametrize(
    ("style", "event", "on"),
    [
        ("fsdp", "hung_kernel", 0),
        ("subgroups", "hung_kernel", 2),
        ("pipeline", "hung_kernel", 1),
        ("graph", "loader", 1),
        pytest.param("fsdp", "extra_collective", 2, marks=slow),
        pytest.param("subgroups", "stuck", 0, marks=slow),
        pytest.param("pipeline", "loader", 2, marks=slow),
        pytest.param("ring", "hung_kernel", 0, marks=slow),
        pytest.param("ring", "silent_network", 1, marks=slow),
    ],
)
def test_other_ways_to_train(run, style, event, on):
    report = nccl.assert_right(run(event, on=on, style=style, ahead=4), event, on)
    queued = [call for entry in report["ranks"] for call in entry.get("gpu_queue", ())]
    assert all(" at nccl.py:" in call for call in queued), queued


@slow
def test_a_kernel_that_hangs_beside_a_replayed_collective_convicts_no_gpu(run):
    assert nccl.DROP_THE_GPU not in assert_ended(run("hung_kernel", style="graph"), "unknown", [], status=1)["next"]


@slow
def test_a_program_that_runs_ahead_to_its_end(run):
    outcome = run("hung_kernel", ahead=1000, env={"VICTIM_STEPS": "2", "VICTIM_ENDS": "once the stall is recorded"})
    nccl.assert_right(outcome, "hung_kernel")


@slow
@either_first
def test_a_recorder_that_has_stopped_with_its_group_blames_nothing_else(run, first):
    (report,) = run("hung_kernel", ahead=1000, first=first, env={"VICTIM_STEPS": "2", "VICTIM_ENDS": "at once"}).reports
    # Whether the native stacks show rank 1 alone in the driver depends on how far the others have come.
    allowed = (("gpu_hang", [1]), ("exit_timeout", [1]), ("exit_timeout", []), ("unknown", []))
    assert (report["cause"], report["culprits"]) in allowed


@slow
def test_with_init_in_the_program(run):
    nccl.assert_right(run("hung_kernel", bare=True, env={"VICTIM_CALLS_INIT": "1"}), "hung_kernel")


@slow
def test_a_collective_that_the_program_has_given_more_time_is_not_cut_short(run, jobs):
    assert_survived(run("long_sleep", timeout=60, env={"VICTIM_GROUP_TIMEOUT": "10"}), jobs)


def test_with_equal_limits_hvdsafe_is_first_and_warns_of_the_one_rank(run):
    outcome = run("hung_kernel", timeout=30, warn_after=6, env={"VICTIM_GROUP_TIMEOUT": "30"})
    report = nccl.assert_right(outcome, "hung_kernel")
    assert "ahead of the process group's own timeout of 30s" in report["why"]
    assert not re.search("timed out|Watchdog caught", outcome.log)
    warning = re.search("warning: no progress.*", outcome.log)[0]
    assert re.search(r"Suspect: rank 1 on .* Where: nccl.py:\d+ in trains, during a wait for the GPU", warning)
    assert "timeout is 30s" not in warning


def test_different_calls_on_the_gpus_end_the_job_after_warn_after(run):
    report = nccl.assert_right(run("extra_collective", ahead=3, timeout=None, warn_after=4), "extra_collective")
    assert "cannot match" in report["why"] and report["where"].startswith(f"rank 1 at {line_of('dist.broadcast(')}")


@pytest.mark.parametrize(
    "event", [pytest.param(name, marks=[] if name == "captures" else slow) for name in nccl.HEALTHY]
)
def test_a_healthy_job(run, jobs, event):
    assert_survived(run(event, on=0, warn_after=2), jobs)


def test_examining_a_rank_leaves_its_graph_capture_whole(run, jobs):
    env = {"VICTIM_LIBRARY": str(standins.preloaded("libwork", jobs.folder))}
    assert_survived(run("native_work_in_a_capture", env=env), jobs)
    assert "monitor 1: examining" in jobs.debug_log.read_text()
