"""`hvdsafe retry` around real jobs."""

import importlib.util
import json
import re
import shlex
import signal
import socket
import subprocess
import sys

import pytest

from hvdsafe.drill.launch import Launch, local_launcher
from tests.jobs.harness import LIMIT, killed_by, victim, wait_for_log

slow = pytest.mark.slow


def retry(*options):
    return [sys.executable, "-m", "hvdsafe", "retry", "--pause", "0", *options, "--"]


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held


def history(jobs):
    return json.loads(jobs.command("report", "--json").stdout)["retry"]


def progress(jobs):
    return [bool(record["progress"]) for record in history(jobs)["attempts"]]


@pytest.mark.parametrize("redirection", ["", "2>&1"])
def test_no_line_of_the_protocol_reaches_the_log(jobs, redirection):
    launcher = [*retry("-n", "2"), "sh", "-c", f'"$@" {redirection}', "sh", *local_launcher(2)]
    outcome = jobs.run("unattended.hangs", launcher=launcher)
    assert outcome.log.count("ending the job") == 2 and not re.search(r"hvdsafe retry \w{16}", outcome.log), outcome.log


def test_a_process_that_outlives_retry_can_still_print(jobs):
    script = "(until [ -e go ]; do sleep 0.05; done; echo late) &"
    with subprocess.Popen([*retry(), "sh", "-c", script], cwd=jobs.folder, stdout=subprocess.PIPE) as command:
        status = command.wait(LIMIT)
        jobs.touch("go")
        assert (status, command.communicate(timeout=LIMIT)[0]) == (0, b"late\n")


def test_a_job_that_resumes_is_restarted_as_often_as_it_needs(jobs, closed_port):
    launcher = [*retry("-n", "2"), *local_launcher(2)]
    notify = {
        "notify_command": "cat >> heard # s3cret",
        "notify": f"http://127.0.0.1:{closed_port.getsockname()[1]}/s3cret",
    }
    outcome = jobs.run("resuming.hangs_every_60_steps", "resumes", "s3cret", launcher=launcher, **notify)
    assert (outcome.status, outcome.survivors, len(outcome.reports)) == (0, [], 3), outcome.log
    assert {entry["step"] for report in outcome.reports for entry in report["ranks"]} == {60}
    assert progress(jobs) == [False, True, True, True]
    assert f"3 hangs, all on {socket.gethostname()}. The job then finished." in jobs.command("report").stdout
    heard = [json.loads(line) for line in (jobs.folder / "heard").read_text().splitlines()]
    restarts = [event for event in heard if event["event"] == "restart"]
    assert [(event["attempt"], event["ranks"]) for event in restarts] == [(1, [1]), (2, [1]), (3, [1])]
    assert all(json.dumps(event) in (jobs.reports / event["job"] / "events.jsonl").read_text() for event in restarts)
    assert "s3cret" not in outcome.log + "".join(path.read_text() for path in jobs.reports.rglob("*.json*"))
    assert " loaded " not in outcome.log


@slow
@pytest.mark.parametrize(
    ("behaviour", "advances"), [("starts_from_scratch", [False, False]), ("saves_only_at_first", [False, True, False])]
)
def test_a_job_that_does_not_advance_is_given_up(jobs, behaviour, advances):
    outcome = jobs.run("resuming.hangs_every_60_steps", behaviour, launcher=[*retry("-n", "2"), *local_launcher(2)])
    assert (outcome.status, outcome.survivors, progress(jobs)) == (75, [], advances), outcome.log
    last = jobs.reports / history(jobs)["attempts"][-1]["job"] / "events.jsonl"
    assert [json.loads(line)["event"] for line in last.read_text().splitlines()][-2:] == ["abort", "give_up"]


@slow
@pytest.mark.parametrize(
    ("causes", "statuses", "attempts"), [("default", killed_by(9), 1), ("default,killed", (0,), 3)]
)
def test_a_killed_rank_with_notes(jobs, causes, statuses, attempts):
    outcome = jobs.run("resuming.is_killed_twice", launcher=[*retry("-n", "2", "--on", causes), *local_launcher(2)])
    assert outcome.status in statuses and outcome.survivors == [], outcome.log
    assert [record["cause"] for record in history(jobs)["attempts"]] == ["killed", "killed", ""][:attempts]


@pytest.mark.parametrize(
    "framework", [pytest.param("tensorflow", marks=slow), pytest.param("torch", marks=pytest.mark.portable)]
)
def test_an_unchanged_program_that_resumes(jobs, framework):
    if not importlib.util.find_spec(framework):
        pytest.skip(f"needs {framework}")
    launcher = [*retry("-n", "2", "--on", "killed"), *local_launcher(2)]
    program = ["-m", "hvdsafe", "run", *victim(f"unchanged.{framework}")]
    outcome = jobs.run_program(*program, launcher=launcher, timeout="1m")
    assert (outcome.status, outcome.survivors, progress(jobs)) == (0, [], [False, True, True]), outcome.log


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_during_the_pause(jobs, number):
    command = [*retry("--pause", "1h", "--on", "killed"), "sh", "-c", "echo started; exit 137"]
    with Launch(command, jobs.reports, cwd=jobs.folder) as job:
        wait_for_log(job, "in 1h00m")
        job.process.send_signal(number)
        outcome = job.finish(LIMIT)
    assert (outcome.status, outcome.log.count("started"), outcome.survivors) == (128 + number, 1, []), outcome.log
    assert "1 killed rank. retry was then told" in jobs.command("report", *jobs.reports.glob("retry-*.json")).stdout


@pytest.mark.parametrize(
    ("program", "status", "attempts", "message"),
    [
        ("once", 0, 2, "attempt 2 of 2"),
        ("block_for_ever", 75, 2, "the last attempt of 2"),
        ("raise_an_error", 1, 1, "'exception' is not among the causes"),
    ],
)
def test_retry(jobs, program, status, attempts, message):
    outcome = jobs.run("hangs.retried", program, launcher=[*retry("-n", "2"), *local_launcher(1)])
    assert (outcome.status, outcome.survivors) == (status, []), outcome.log
    assert (outcome.log.count("blamed so far"), outcome.log.count("so far: none")) == (attempts, attempts)
    assert message in outcome.log
    assert "Attempts: " in jobs.command("report", "elsewhere").stdout


def test_retry_stops_when_interrupted(jobs):
    with jobs.start("hangs.fails_on_request", "hold_the_gil", launcher=[*retry(), *local_launcher(1)]) as job:
        wait_for_log(job, "ready")
        job.process.send_signal(2)
        outcome = job.finish(LIMIT)
    assert outcome.status not in (0, None) and outcome.log.count("ready") == 1 and outcome.survivors == []


LOST_HOST = r"""echo "hvdsafe retry $OMPI_MCA_hvdsafe_retry_token" '{"cause": "unreachable", "report": null}' >&2"""
LOST_HOST += "; echo told of unreachable >&2"
OLD_REPORT = """echo 'hvdsafe: ending the job. Rank 1 is out of reach.
hvdsafe retry 0123456789abcdef {"cause": "unreachable", "report": null}' >&2; echo told of unreachable >&2"""


@pytest.mark.parametrize(
    "script",
    [
        "{lost}; wait_for seen; {mpirun} sleep 1.5",
        '{mpirun} sh -c "touch up; sleep 1.5" & wait_for up; {mpirun} sh lost; wait $!',
        "{mpirun} sh quoting",
    ],
    ids=["later", "beside", "quoting an old report"],
)
def test_retry_spares_a_healthy_launch(jobs, script):
    (jobs.folder / "lost").write_text(f"{LOST_HOST}; sleep 1")
    (jobs.folder / "quoting").write_text(f"{OLD_REPORT}; sleep 1.5")
    helper = 'wait_for() { until [ -e "$1" ]; do sleep 0.02; done; }; '
    script = helper + script.format(lost=LOST_HOST, mpirun=shlex.join(local_launcher(1)))
    with Launch([*retry("-n", "1", "--grace", "0.5s"), "sh", "-c", script], jobs.reports, cwd=jobs.folder) as job:
        wait_for_log(job, "unreachable")
        (jobs.folder / "seen").touch()
        outcome = job.finish(LIMIT)
    assert (outcome.status, outcome.survivors) == (0, []) and "killed mpirun" not in outcome.log, outcome.log
