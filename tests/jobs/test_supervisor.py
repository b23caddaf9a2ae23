"""The process that `hvdsafe run` leaves to the launcher, and what a rank's end does to its monitor in a container."""

import os
import signal
import sys

import pytest

from hvdsafe.util.linux import HELPER_NAME
from tests.jobs.harness import LIMIT, assert_ended, victim, wait_for_log
from tests.jobs.surroundings import AS_PROCESS_1, can_make_containers

RUN = ("-m", "hvdsafe", "run")
# As tini does, it ends with its child, and the kernel then kills the rest of the container.
INIT = [
    sys.executable,
    "-c",
    """
import pathlib, subprocess, sys
pathlib.Path("/proc/self/comm").write_text("tini")
sys.exit(abs(subprocess.call(sys.argv[1:])))
""",
]


@pytest.fixture(params=[[], INIT], ids=["as process 1", "under an init"])
def container(request):
    if not can_make_containers():
        pytest.skip("needs the right to make namespaces")
    return [*AS_PROCESS_1, *request.param]


def test_a_crash_in_a_container_leaves_a_report(jobs, container):
    outcome = jobs.run_program(*RUN, *victim("supervised.crashes"), launcher=container)
    assert_ended(outcome, "crash", [0], status=(signal.SIGSEGV, 128 + signal.SIGSEGV))


@pytest.mark.parametrize("command", [RUN, ()], ids=["run", "init"])
def test_a_healthy_job_in_a_container_leaves_its_last_metrics_and_no_folder(jobs, container, command):
    program = victim("supervised.trains_until_there_are_metrics")
    outcome = jobs.run_program(*command, *program, launcher=container, metrics_file="job.prom")
    (running,) = [
        line for line in (jobs.folder / "job.prom").read_text().splitlines() if line.startswith("hvdsafe_running")
    ]
    assert outcome.status == 0 and float(running.split()[-1]) == 0 and not jobs.reports.exists(), outcome.log


def test_a_signal_from_outside_the_container_reaches_the_rank_once(jobs):
    if not can_make_containers():
        pytest.skip("needs the right to make namespaces")
    with jobs.launch(*RUN, *victim("supervised.counts_signals"), launcher=AS_PROCESS_1) as job:
        wait_for_log(job, "ready")
        (process_1,) = [found for found in job.processes() if found.ppid() == job.process.pid]
        os.kill(process_1.pid, signal.SIGUSR1)
        outcome = job.finish(LIMIT)
    assert outcome.status == 0 and "got 1 signal" in outcome.log, outcome.log


@pytest.mark.parametrize("execs", [0, 2])
def test_a_rank_has_two_helpers_however_often_it_execs(jobs, execs):
    with jobs.launch(*RUN, *victim("supervised.execs_and_crashes", execs)) as job:
        wait_for_log(job, "ready", count=2)
        helpers = [found.cmdline()[5] for found in job.processes() if found.name() == HELPER_NAME]
        jobs.touch("go")
        outcome = job.finish(LIMIT)
    assert sorted(helpers) == ["hvdsafe.monitor"] * 2 + ["hvdsafe.supervisor.supervisor"] * 2
    report = assert_ended(outcome, "crash", [1], status=(signal.SIGSEGV, 128 + signal.SIGSEGV))
    assert "my last words" in report["ranks"][1]["last_words"]["tail"]
