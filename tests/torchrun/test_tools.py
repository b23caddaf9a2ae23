"""status, dump, doctor, events, cuda_synchronize and rescue."""

import json
import re
import subprocess
import sys

import pytest

from tests.jobs.harness import LIMIT, assert_ended, ranks, wait_for_log


def test_status_dump_and_events_of_a_hung_job(start, jobs):
    with start("fails", "block_for_ever", timeout="1h", warn_after=1, notify_command="cat >> told.jsonl") as job:
        wait_for_log(job, "ready", 2)
        # With so short a warn_after, a rank that is slower to import PyTorch may have caused a stall already.
        wait_for_log(job, "Suspect: rank 1", job.log.count("Suspect: rank 1") + 1)
        status = jobs.command("status").stdout
        assert "waiting for rank 1" in status and "backward()" in status
        assert "block_for_ever" in jobs.command("dump").stdout
        ranks(job)[1].kill()
        assert_ended(job.finish(LIMIT), "crash", [1], status=1)
    events = [json.loads(line) for line in (jobs.folder / "told.jsonl").read_text().splitlines()]
    assert [(event["event"], event["ranks"]) for event in events[-2:]] == [("stall", [1]), ("abort", [1])]


def test_doctor(jobs):
    outcome = jobs.run_program("-m", "hvdsafe", "doctor", on="distributed")
    assert (outcome.status, outcome.survivors) == (0, []), outcome.log
    assert "all 2 ranks are in touch" in outcome.log and "torch.distributed, DataLoader" in outcome.log


def test_cuda_synchronize(run, new_driver):
    outcome = run("hangs_on_the_gpu", timeout="1m", env={"LD_LIBRARY_PATH": str(new_driver)})
    assert "its compute stream is stuck" in assert_ended(outcome, "gpu_hang", [1], status=1)["why"]


@pytest.mark.parametrize(("fault", "cause"), [("block_for_ever", "stuck"), ("get_killed", "crash")])
def test_rescue_saves_the_last_whole_step(run, jobs, fault, cause):
    outcome = run("is_rescued", fault)
    assert assert_ended(outcome, cause, [0], status=1)["rescue"]["outcome"] == "saved", outcome.log
    show = "import torch; print(*torch.load('saved.pt').values())"
    saved = subprocess.check_output([sys.executable, "-c", show], cwd=jobs.folder, timeout=LIMIT, text=True)
    assert saved.split() == ["5", re.search(r"weight: (\S+)", outcome.log)[1]]


@pytest.mark.portable
@pytest.mark.parametrize(("fault", "kind"), [("leave_early", "abort"), ("block_at_exit", "abort"), (None, "finished")])
def test_finished_waits_for_the_ranks_that_outlive_rank_0(run, jobs, fault, kind):
    program = ("fails", fault, int(fault == "block_at_exit")) if fault else ("votes",)
    outcome = run(*program, bare=not fault, ranks=3, timeout=30, exit_timeout=3, notify_command="cat >> told")
    told = [json.loads(line)["event"] for line in (jobs.folder / "told").read_text().splitlines()]
    endings = [event for event in told if event != "stall"]  # on a loaded host, Python's shutdown outlasts exit_timeout
    assert endings == [kind] and (outcome.status == 0) == (kind == "finished"), outcome.log


def test_doctor_warns_of_a_release_that_is_newer_than_any_tested(jobs):
    (jobs.folder / "deepspeed-9.0.dist-info").mkdir()
    (jobs.folder / "deepspeed-9.0.dist-info/METADATA").write_text("Name: deepspeed\nVersion: 9.0\n")
    result = jobs.command("doctor", "--backend=torch")
    assert result.returncode == 0 and "warning versions deepspeed 9.0 is newer than" in result.stdout, result
