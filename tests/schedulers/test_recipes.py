"""The recipes for MPI of docs/slurm.md and docs/sge.md on real schedulers."""

import re
import time

import psutil
import pytest

from tests.jobs.harness import ROOT, assert_ended, assert_survived, stacks_of, wait_until
from tests.schedulers.batch_job import TIMEOUT, BatchJob, recipe

only_slurm = pytest.mark.parametrize("cluster", ["slurm"], indirect=True)
only_sge = pytest.mark.parametrize("cluster", ["sge"], indirect=True)
RANK, LAUNCHER = r"\S*python\S* \S*hvdsafe run train.py", r"(?s)\S*(prterun|mpirun) .*"
ON_TWO_NODES = ["--nodes=2"]


def assert_hangs(outcome, count, status):
    assert [(report["cause"], report["culprits"]) for report in outcome.reports] == count * [("stuck", [1])], (
        outcome.log
    )
    assert all("block_for_ever" in stacks_of(report, 1) for report in outcome.reports), outcome.log
    assert outcome.log.count("hvdsafe: ending the job") == count, outcome.log
    assert (outcome.status, outcome.survivors) == (status, []), outcome.log


@pytest.mark.parametrize("on", ["mpi", "tensorflow"])
def test_a_healthy_job_finishes(cluster, jobs, on):
    with BatchJob(cluster, jobs, on=on) as job:
        job.wait_for_log("ready", 2)
        time.sleep(TIMEOUT)
        jobs.touch("stop")
        outcome = job.finish()
    assert_survived(outcome, jobs)
    assert outcome.log.count("at the end") == 2 and "hvdsafe:" not in outcome.log, outcome.log


@pytest.mark.parametrize("on", ["mpi", "tensorflow"])
def test_a_hung_job_is_requeued_and_then_finishes(cluster, jobs, on):
    jobs.touch("hang-once")
    with BatchJob(cluster, jobs, on=on) as job:
        job.wait_for_log("ready", 4)
        jobs.touch("stop")
        outcome = job.finish()
    assert_hangs(outcome, 1, status=0)
    assert outcome.log.count("at the end") == 2, outcome.log


def test_a_job_that_always_hangs_is_requeued_three_times(cluster, jobs):
    jobs.touch("hang")
    with BatchJob(cluster, jobs) as job:
        assert_hangs(job.finish(), 4, status=75)


def suspend(cluster, job, stopping):
    """Returns once the processes whose command lines match `stopping` have stopped."""
    job.wait_for_log("ready", 2)
    chosen = [process for process, words in job.processes().items() if re.fullmatch(stopping, words)]
    assert chosen, job.processes()
    cluster.suspend(job.id)
    wait_until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in chosen), lambda: job.log)


def assert_survives_suspension(cluster, jobs, job, stopping):
    jobs.touch("chatter")  # a rank that runs on would soon fill a pipe to its stopped launcher
    suspend(cluster, job, stopping)
    time.sleep(3 * TIMEOUT)
    cluster.resume(job.id)
    time.sleep(TIMEOUT)
    jobs.touch("stop")
    outcome = job.finish()
    assert_survived(outcome, jobs)
    assert outcome.log.count("at the end") == 2, outcome.log


def test_a_suspended_job_survives(cluster, jobs):
    with BatchJob(cluster, jobs) as job:
        assert_survives_suspension(cluster, jobs, job, LAUNCHER if cluster.heading == "SGE" else RANK)


@only_sge
def test_a_queue_that_suspends_with_sigtstp_stops_the_ranks_and_they_survive(cluster, jobs):
    cluster.machine.run("qconf", "-mattr", "queue", "suspend_method", "SIGTSTP", "all.q")
    with BatchJob(cluster, jobs) as job:
        assert_survives_suspension(cluster, jobs, job, RANK)


def test_a_job_that_is_cancelled_while_suspended_leaves_no_process(cluster, jobs):
    with BatchJob(cluster, jobs) as job:
        suspend(cluster, job, LAUNCHER if cluster.heading == "SGE" else RANK)
        cluster.cancel(job.id)
        outcome = job.finish()
    assert outcome.status != 0 and outcome.survivors == [], outcome.log


def assert_saved_on_request(outcome, jobs):
    assert_survived(outcome, jobs)
    first, second = re.findall(r"saving after .*", outcome.log)
    assert first == second and "on request" in first and "hvdsafe:" not in outcome.log, outcome.log


def test_the_warning_of_the_end_lets_all_ranks_save_the_same_step(cluster, jobs):
    with BatchJob(cluster, jobs) as job:
        job.wait_for_log("ready", 2)
        cluster.announce_end(job.id)
        assert_saved_on_request(job.finish(), jobs)


@only_slurm
def test_the_warning_reaches_the_ranks_through_mpirun(cluster, jobs):
    with BatchJob(cluster, jobs, recipe("mpirun"), ON_TWO_NODES) as job:
        job.wait_for_log("ready", 2)
        cluster.announce_end(job.id)
        assert_saved_on_request(job.finish(), jobs)


@only_sge
def test_a_job_saves_at_its_hard_time_limit(cluster, jobs):
    with BatchJob(cluster, jobs, words=["-l", "h_rt=15"]) as job:
        assert_saved_on_request(job.finish(), jobs)


def test_a_program_that_never_votes_is_told_before_it_is_killed(cluster, jobs):
    with BatchJob(cluster, jobs, program=ROOT / "tests/victims/never_votes.py") as job:
        job.wait_for_log("ready", 2)
        cluster.announce_end(job.id)
        job.wait_for_log("nothing in this program reads it")
        cluster.cancel(job.id)
        outcome = job.finish()
    assert outcome.log.count("hvdsafe: warning") == 1, outcome.log
    assert outcome.status != 0 and outcome.survivors == [], outcome.log
    # Grid Engine kills only mpirun, and the ranks then fail by themselves.
    expected = ([], ["crash"]) if cluster.heading == "SGE" else ([],)
    assert [report["cause"] for report in outcome.reports] in expected, outcome.log


@only_slurm
@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
def test_a_hang_before_init_on_another_node_gets_one_report(cluster, jobs, launcher):
    """Until init, the monitors find each other only by the launch key."""
    jobs.touch("hang-before-init")
    script = f"#!/bin/bash\n{launcher} hvdsafe run train.py\n"
    with BatchJob(cluster, jobs, script, ON_TWO_NODES, startup_timeout=8) as job:
        outcome = job.finish()
    hosts, keys = zip(*re.findall(r"on (\w+) has the key (\w+)", outcome.log))
    assert sorted(hosts) == ["a", "b"] and keys[0] == keys[1], outcome.log
    assert_ended(outcome, "init_timeout", [1], frame="block_for_ever")


@only_slurm
@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
def test_a_hang_on_another_node_is_requeued(cluster, jobs, launcher):
    jobs.touch("hang-once")
    with BatchJob(cluster, jobs, recipe("srun").replace("srun", launcher), ON_TWO_NODES) as job:
        job.wait_for_log("ready", 4)
        jobs.touch("stop")
        outcome = job.finish()
    assert_hangs(outcome, 1, status=0)
    assert [entry["host"] for entry in outcome.reports[0]["ranks"]] == ["a", "b"]
