"""The command line against real jobs: healthy, hung and dead."""

import json
import subprocess
import sys

import pytest

from hvdsafe.drill.launch import Launch
from tests.jobs.harness import LIMIT, ROOT, assert_survived, wait_for_log, wait_until


def test_status_and_dump_leave_a_healthy_job_running(jobs):
    with jobs.start("healthy.trains_until_told", timeout=30) as job:
        wait_for_log(job, "ready", 2)
        elsewhere = [sys.executable, "-m", "hvdsafe", "status"]
        wait_until(lambda: subprocess.run(elsewhere, cwd="/", capture_output=True).returncode == 0, str)
        status = json.loads(jobs.command("status", "--json").stdout)
        assert [(entry["rank"], entry["phase"]) for entry in status["ranks"]] == [(0, "running"), (1, "running")]
        assert "train_until" in jobs.command("dump", status["job"][-4:]).stdout
        assert jobs.command("report").stdout.startswith("hvdsafe: the job is still running")
        (jobs.reports / status["job"] / "ask-status-abandoned").touch()
        with subprocess.Popen([*elsewhere, "--watch"], stdout=subprocess.PIPE, text=True) as watch:
            assert "2 ranks" in watch.stdout.readline()
            (jobs.folder / "stop").touch()
            assert watch.communicate(timeout=LIMIT)[0].endswith("The job has ended.\n")
        assert_survived(job.finish(LIMIT), jobs)
    for command in ("status", "dump", "report"):
        result = jobs.command(command)
        assert result.returncode == 1 and "Traceback" not in result.stderr and result.stderr


@pytest.mark.slow
def test_a_hung_job_that_is_then_killed_outright(jobs):
    with jobs.start("hangs.fails_on_request", "hold_the_gil", timeout="1h", warn_after=1.5) as job:
        wait_for_log(job, "ready", 2)
        (jobs.folder / "hang").touch()
        wait_for_log(job, "Suspect: rank 1")
        status = jobs.command("status").stdout
        assert "1 *" in status and "barrier" in status and "waiting for rank 1" in status
        assert "hold_the_gil" in jobs.command("dump").stdout
        assert job.process.poll() is None
        processes = job.processes()
        for act in ("suspend", "kill"):
            for process in processes:
                getattr(process, act)()
    report = json.loads(jobs.command("report", "--json").stdout)
    assert (report["cause"], report["culprits"], report["action"]) == ("stuck", [1], "assembled")
    assert "file=[bold]x" in jobs.command("report", "--rank", 1).stdout
    dead = jobs.command("status")
    assert dead.returncode == 1 and "hvdsafe report" in dead.stderr


@pytest.mark.slow
def test_doctor_under_mpirun(jobs, new_driver):
    outcome = jobs.run_program("-m", "hvdsafe", "doctor", env={"LD_LIBRARY_PATH": str(new_driver)})
    assert_survived(outcome, jobs)
    for finding in ("is writable", "native stacks can", "context events", "NVML sees 2", "both use", "all 2 ranks are"):
        assert finding in outcome.log


@pytest.mark.slow
def test_doctor_gives_remedies(jobs, no_ptrace):
    outcome = jobs.run_program("-m", "hvdsafe", "doctor", "--json", launcher=[no_ptrace], dir="/proc/nowhere")
    findings = {finding["check"]: finding for finding in json.loads(outcome.log)["findings"]}
    assert outcome.status == 1
    assert "HVDSAFE_DIR" in findings["folder"]["remedy"] and "SYS_PTRACE" in findings["ptrace"]["remedy"]


def test_a_drill_fails_when_the_verdict_is_missing(jobs):
    result = jobs.command("drill", "stuck", "--json", "--", "true")
    assert result.returncode == 1 and not json.loads(result.stdout)[0]["passed"]
    assert "Did you mean 'stuck'?" in jobs.command("drill", "stuk").stderr


@pytest.mark.slow
def test_a_drill_from_an_installed_wheel(jobs):
    source, site = jobs.folder / "source", jobs.folder / "site"
    source.mkdir()
    subprocess.run(["cp", "-r", "hvdsafe", "setup.cfg", "pyproject.toml", "README.md", source], cwd=ROOT, check=True)
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*install, "--target", site, source], check=True, timeout=LIMIT)
    assert (site / "hvdsafe/py.typed").exists()
    with Launch(
        [site / "bin/hvdsafe", "drill", "stuck", "--backend=mpi"], jobs.reports, {"PYTHONPATH": str(site)}, jobs.folder
    ) as drill:
        outcome = drill.finish(LIMIT)
    assert outcome.status == 0 and "passed stuck" in outcome.log, outcome.log
