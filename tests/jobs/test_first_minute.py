"""What a job says and does long before its timeout: the first warning, a proved deadlock, and `hvdsafe abort`."""

import datetime
import inspect
import json
import re
import shutil
import socket
import subprocess
import sys

import pytest

from hvdsafe.drill.faults import FAULTS
from hvdsafe.drill.launch import local_launcher
from tests.jobs.harness import LIMIT, assert_ended, assert_survived, victim, wait_for_log, wait_until

DEFAULTS = {"timeout": None, "exit_timeout": None}
# The other drills end at once, or go on making progress.
HANGS = {
    "stuck": "10m",
    "gil": "10m",
    "input_stall": "10m",
    "frozen": "10m",
    "init_timeout": "30m",
    "exit_timeout": "5m",
}


def first_event(jobs, job):
    told = jobs.folder / "told"
    wait_until(lambda: told.exists() and told.read_text().endswith("\n"), lambda: job.log)
    return json.loads(told.read_text().splitlines()[0])


@pytest.mark.parametrize("backend", ["mpi", pytest.param("horovod", marks=pytest.mark.slow)])
@pytest.mark.parametrize("drill", HANGS)
def test_the_first_warning_of_a_drill_has_the_line_and_abort_ends_it_as_the_deadline_would(jobs, drill, backend):
    fault = FAULTS[drill]
    act = FAULTS["stuck"].act if drill == "exit_timeout" else fault.act
    lines, first = inspect.getsourcelines(act)
    where = f"faults.py:{first + len(lines) - 1} in {act.__name__}"
    options = {**DEFAULTS, "warn_after": 6, "notify_command": "cat >> told"}
    with jobs.launch(
        "-m", "hvdsafe", "run", "-m", "hvdsafe.drill.job", drill, f"--backend={backend}", **options
    ) as job:
        event = first_event(jobs, job)
        wait_for_log(job, "hvdsafe: warning:")
        assert (event["event"], event["ranks"], event["hosts"]) == ("stall", [1], [socket.gethostname()]), job.log
        assert event["where"].startswith(where) and event["name"] == "job.py"
        left = datetime.datetime.fromisoformat(event["ends_at"]) - datetime.datetime.fromisoformat(event["time"])
        assert int(HANGS[drill][:-1]) * 60 - 60 < left.total_seconds() < int(HANGS[drill][:-1]) * 60
        warning = re.search("hvdsafe: warning: (.*)", job.log)[1]
        assert re.search(f"Suspect: rank 1 on .* Where: {where}.* the job ends in .*timeout is {HANGS[drill]}", warning)
        assert (
            "examining" not in jobs.debug_log.read_text() and "collected for suspects" not in jobs.debug_log.read_text()
        )

        assert re.search(r"the job ends in \d+m", jobs.command("status").stdout)
        aborted = jobs.command("abort")
        outcome = job.finish(LIMIT)
    report = assert_ended(outcome, fault.cause, [1])
    assert aborted.returncode == 0 and report["summary"] in aborted.stdout and "`hvdsafe abort`" in report["why"]
    last = json.loads((jobs.folder / "told").read_text().splitlines()[-1])
    assert last["event"] == "abort" and "below" not in last["next"]


def test_the_warning_says_that_it_cannot_see_a_rank_that_hangs_before_its_protection(jobs):
    with jobs.launch("-m", "hvdsafe.drill.job", "init_timeout", "--backend=mpi", warn_after=2, **DEFAULTS) as job:
        wait_for_log(job, "Suspect: rank 1. Its line is not known.")


def test_abort_ends_a_healthy_job_even_under_warn_and_retry_starts_it_again(jobs):
    retry = [sys.executable, "-m", "hvdsafe", "retry", "--pause", "0", "--", *local_launcher(2)]
    options = {**DEFAULTS, "action": "warn", "env": {"HVDSAFE_NAME": "my run"}}
    with jobs.start("unattended.saves_and_trains_until", "stop", launcher=retry, **options) as job:
        wait_for_log(job, "ready", 2)
        wait_until(lambda: "my run" in jobs.command("status").stdout, lambda: job.log)
        assert [jobs.command("abort", name).returncode for name in ("my", "")] == [1, 1]
        silent = jobs.reports / "suspended"
        shutil.copytree(next(jobs.reports.glob("2*")), silent)
        assert "Several jobs" in jobs.command("abort").stderr
        shutil.rmtree(silent)
        assert json.loads(jobs.command("abort", "my run", "--json").stdout)["name"] == "my run"
        wait_for_log(job, "ready", 4)
        jobs.touch("stop")
        outcome = job.finish(LIMIT)
    report = assert_ended(outcome, "manual", [], status=0)
    assert report["exit_code"] == 75 and report["rescue"]["outcome"] == "saved"


def test_watch_waits_for_a_job_that_has_not_started(jobs):
    command = [sys.executable, "-m", "hvdsafe", "status", "--watch"]
    with subprocess.Popen(command, cwd=jobs.folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as watch:
        try:
            assert watch.stderr.readline().startswith("Waiting for the job to start")
            with jobs.start("healthy.trains_until_told", timeout=30) as job:
                assert next(line for line in watch.stdout if line.startswith("job 2")).endswith("healthy.py\n")
                jobs.touch("stop")
                assert_survived(job.finish(LIMIT), jobs)
            assert watch.communicate(timeout=LIMIT)[0].endswith("The job has ended.\n")
        finally:
            watch.kill()


@pytest.mark.parametrize("program", ["deadlocks", pytest.param("meets_a_barrier", marks=pytest.mark.slow)])
def test_a_proved_deadlock_ends_after_warn_after(jobs, program):
    outcome = jobs.run(f"orders.{program}", on="tensorflow", warn_after=2, **DEFAULTS)
    report = assert_ended(outcome, "mismatch", [])
    assert "cannot match" in report["why"] and re.match(r"rank 0 at \S+ .*; rank 1 at ", report["where"])


def test_threads_that_call_collectives_in_other_orders_are_left_alone(jobs):
    outcome = jobs.run("orders.is_healthy", on="tensorflow", warn_after=1, **DEFAULTS)
    assert_survived(outcome, jobs)
    assert "The ranks wait in different collectives" in outcome.log


@pytest.mark.slow
def test_a_deadlock_in_a_section_waits_for_timeout(jobs):
    outcome = jobs.run_program(*victim("orders.deadlocks_in_a_section"), on="tensorflow", warn_after=1, timeout=8)
    assert "timeout is 8s" in assert_ended(outcome, "mismatch", [])["why"]
