"""The option gpu_dump under a real launcher. The simulated driver writes the dumps that each test lays out."""

import os
import stat
from pathlib import Path

import pytest

from tests.jobs.harness import LIMIT, assert_ended, assert_survived
from tests.simulator.dumps import CONV, CONV_NAME, NCCL, Grid, dump

slow = pytest.mark.slow


@pytest.fixture
def run(jobs, new_driver, tmp_path_factory):
    def run(name, *arguments, dumps=(), env=None, **settings):
        temporary = tmp_path_factory.mktemp("temporary")
        for rank, content in enumerate(dumps):
            (jobs.folder / f"dump-of-{rank}").write_bytes(content)
        env = {"LD_LIBRARY_PATH": str(new_driver), "TMPDIR": str(temporary), **(env or {})}
        with jobs.start(f"gpu.{name}", *arguments, env=env, **{"gpu_dump": True, **settings}) as job:
            outcome = job.finish(LIMIT, grace=30)  # a dead rank's dump is read after mpirun has gone
        assert not list(temporary.glob("hvdsafe*")), outcome.log
        return outcome

    return run


def test_the_dumps_decide_where_every_gpu_is_pending(run, jobs):
    outcome = run("all_wait_for_their_gpus", dumps=[dump([Grid(NCCL)]), dump([Grid(CONV)])])
    report = assert_ended(outcome, "gpu_hang", [1])
    assert f"kernel {CONV_NAME}" in report["where"] and CONV_NAME in outcome.log
    assert report["ranks"][1]["kernels"] == [{"name": CONV_NAME, "device": 0}]
    (kept,) = jobs.reports.glob("*/*.nvcudmp")
    assert kept == Path(report["ranks"][1]["gpu_dump"]) and (kept.parent / "report.json").exists()
    assert stat.S_IMODE(kept.stat().st_mode) == 0o600 and kept.read_bytes() == dump([Grid(CONV)])


@pytest.mark.parametrize(("ending", "status"), [("raises", 75), pytest.param("aborts", 134, marks=slow)])
def test_the_faulting_kernel_is_named(run, ending, status):
    dumps = [b"", dump([Grid(NCCL), Grid(CONV, fault="warp")])]
    report = assert_ended(run("faults_in_a_kernel", ending, dumps=dumps, timeout="1h"), "gpu_error", [1], status)
    assert f"in faults_in_a_kernel, kernel {CONV_NAME} (" in report["where"]  # and not NCCL's beside it


@slow
@pytest.mark.parametrize(
    ("trouble", "note"), [("late", "no dump within"), ("cut short", "cannot be read"), ("endless", "cannot be read")]
)
def test_a_bad_dump_costs_only_the_kernel_s_name(run, trouble, note):
    whole = dump([Grid(CONV)])
    dumps = [b"", whole[: len(whole) // 2] if trouble == "cut short" else whole]
    outcome = run("hangs_in_a_kernel", 1, dumps=dumps, env={"SIMULATED_DUMP_IS": trouble}, gpu_dump="3s")
    report = assert_ended(outcome, "gpu_hang", [1], frame="cuEventSynchronize")
    assert note in report["ranks"][1]["missing"][0] and "kernels" not in report["ranks"][1]


@slow
def test_the_user_s_variables_stand_and_a_driver_that_needs_a_long_trigger_gets_it(run, jobs):
    env = {
        "CUDA_COREDUMP_FILE": "core.%h.%p.%t",
        "CUDA_COREDUMP_PIPE": "pipe.%p",
        "SIMULATED_DUMP_IS": "hard to trigger",
    }
    env["CUDA_COREDUMP_GENERATION_FLAGS"] = "skip_abort"
    outcome = run("hangs_in_a_kernel", 1, dumps=[b"", dump([Grid(CONV)])], env=env)
    report = assert_ended(outcome, "gpu_hang", [1])
    (theirs,) = jobs.folder.glob(f"core.{os.uname().nodename}.*")
    assert CONV_NAME in report["where"] and report["ranks"][1]["gpu_dump"] == str(theirs)
    assert "simulated dump with skip_abort\n" in outcome.log and not list(jobs.reports.glob("*/*.nvcudmp"))


def test_a_healthy_job_is_not_dumped_and_leaves_nothing(run, jobs):
    outcome = run("trains")
    assert_survived(outcome, jobs)
    assert "simulated dump" not in outcome.log and "warning" not in outcome.log


def test_it_is_said_once_if_cuda_started_first(run, jobs):
    outcome = run("trains", "CUDA first")
    assert_survived(outcome, jobs)
    assert outcome.log.count("gpu_dump has no effect") == 1
