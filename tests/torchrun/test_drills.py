"""Every drill under torchrun, on one host and on two."""

import pytest

from hvdsafe.drill.faults import FAULTS
from hvdsafe.drill.launch import beside_python
from tests.jobs.harness import LIMIT, assert_ended, monitors, wait_for_log, wait_until


def assert_passed(result):
    assert result.returncode == 0 and result.stdout.startswith("passed"), result.stdout + result.stderr


def drills(portable):
    cases = [pytest.param(name, marks=[pytest.mark.portable] * (name in portable)) for name in FAULTS]
    return pytest.mark.parametrize("drill", cases)


@drills(portable={"stuck", "frozen", "exception", "killed", "early_exit"})
def test_on_one_host(jobs, drill):
    assert_passed(jobs.command("drill", drill, "--backend=torch"))


@pytest.mark.parametrize("drill", FAULTS)
def test_on_two_hosts(jobs, hosts, drill):
    assert_passed(jobs.command("drill", drill, "--backend=torch", "--", *hosts.torchruns()))


def test_with_the_users_own_torchrun_command(jobs):
    assert_passed(
        jobs.command("drill", "exception", "--", beside_python("torchrun"), "--standalone", "--nproc-per-node=2")
    )


def test_a_host_is_cut_off(jobs, hosts):
    with jobs.start("healthy.trains_until_told", on="distributed", launcher=hosts.torchruns()) as job:
        wait_for_log(job, "ready", 2)
        wait_until(lambda: '"role": "out' not in jobs.command("status", "--json").stdout, str)
        hosts.drop("b")
        wait_for_log(job, "Full report")
        hosts.heal("b")
        outcome = job.finish(LIMIT)
    assert "host b" in assert_ended(outcome, "unreachable", [1], status=1)["who"]


@pytest.mark.portable
def test_a_monitor_that_is_held_up_still_learns_that_rank_0_has_finished(start, jobs):
    with start("hangs_after_the_other_has_left", timeout="1h", exit_timeout=5) as job:
        wait_for_log(job, "ready", 2)
        wait_until(lambda: '"role": "out' not in jobs.command("status", "--json").stdout, str)
        first, second = sorted(monitors(job), key=lambda monitor: monitor.environ()["RANK"])
        second.suspend()
        jobs.touch("leave")
        wait_until(lambda: first not in monitors(job), lambda: job.log)
        second.resume()
        outcome = job.finish(LIMIT)
    assert_ended(outcome, "exit_timeout", [1], status=1, frame="block_for_ever")


@pytest.mark.portable
def test_the_end_does_not_wait_for_a_monitor_that_has_left(run):
    assert_ended(run("finishes_during_its_callback", callback_timeout="1h"), "requested", [0], status=1)
