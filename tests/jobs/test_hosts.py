"""Jobs on three hosts that share no report folder."""

import re
import shlex
import signal
import sys

import pytest

from hvdsafe.jobdir import store
from tests.jobs.harness import LIMIT, assert_ended, killed_by, monitors, ranks, wait_for_log, wait_until


def start(jobs, hosts, *program, under=(), **options):
    return jobs.start(*program, launcher=[*under, *hosts.launcher()], dir=hosts.folder / "reports", **options)


def reports_on(hosts, *names):
    return [store.read_report(path) for name in names for path in hosts.folder.glob(f"on-{name}/*/report.json")]


@pytest.mark.parametrize("options", [{}, {"interface": "eth0", "ports": "20000-20010"}], ids=["found", "chosen"])
def test_a_hang_on_another_host(jobs, hosts, options):
    with start(jobs, hosts, "hangs.fails", "block_for_ever", on="tensorflow", **options) as job:
        outcome = job.finish(LIMIT)._replace(reports=reports_on(hosts, "a", "b", "c"))
    assert "host b" in assert_ended(outcome, "stuck", [1], frame="block_for_ever")["who"]


def cut_off(job, jobs, hosts, host):
    wait_for_log(job, "ready", 3)
    wait_until(lambda: '"role": "out' not in jobs.command("status", "--json", hosts.folder / "on-a").stdout, str)
    hosts.drop(host)


def assert_unreachable(outcome, rank, host):
    report = outcome.reports[0]
    assert (report["cause"], report["culprits"], outcome.status, outcome.survivors) == ("unreachable", [rank], 75, [])
    assert f"host {host}" in report["who"]


def test_the_host_of_rank_0_is_cut_off(jobs, hosts):
    with start(jobs, hosts, "healthy.trains_until_told") as job:
        cut_off(job, jobs, hosts, "a")
        # Each side ends by itself, with no help from the launcher.
        wait_until(lambda: not ranks(job) and not monitors(job), lambda: job.log)
        hosts.heal("a")
        outcome = job.finish(LIMIT)._replace(reports=reports_on(hosts, "c"))
    assert_unreachable(outcome, 0, "a")


def test_a_rank_that_is_ended_later_than_its_peers_does_not_change_the_status(jobs, hosts):
    # Open MPI aborts with status 14 in a rank whose TCP connection closes.
    linger = ["sh", "-c", '"$@"; status=$?; sleep 1; exit $status', "sh"]
    launcher = [*hosts.launcher(), *(shlex.quote(word) for word in linger)]
    options = {"dir": hosts.folder / "reports", "ports": "20000-20010", "callback_timeout": "1m"}
    with jobs.start("hangs.hangs_and_is_ended_on_request", launcher=launcher, **options) as job:
        wait_for_log(job, "wrapping up", 3)
        hosts.drop("c", "tcp sport 20000-20010")  # so that the order to end does not reach it
        jobs.touch("go")
        outcome = job.finish(LIMIT)._replace(reports=reports_on(hosts, "a"))
    assert (outcome.status, outcome.survivors) == (75, []), outcome.log


@pytest.mark.slow
def test_retry_does_not_wait_for_a_host_that_stays_lost(jobs, hosts):
    retry = [sys.executable, "-m", "hvdsafe", "retry", "-n", "1", "--grace", "5s", "--"]
    with start(jobs, hosts, "healthy.trains_until_told", under=retry) as job:
        cut_off(job, jobs, hosts, "b")
        wait_until(lambda: job.process.poll() is not None, lambda: job.log)
        hosts.heal("b")  # so that Open MPI's daemon there learns of the end
        outcome = job.finish(LIMIT, grace=60)._replace(reports=reports_on(hosts, "a"))
    assert_unreachable(outcome, 1, "b")
    assert "killed mpirun" in outcome.log


@pytest.mark.slow
@pytest.mark.parametrize("places", ["-H a,b,c", "--hostfile hosts"])
def test_retry_leaves_a_lost_host_out(jobs, hosts, places):
    listed = "a slots=1\nb slots=1\nc slots=1  # the spare\n"
    (jobs.folder / "hosts").write_text(listed)
    retry = [sys.executable, "-m", "hvdsafe", "retry", "--grace", "1s", "--pause", "0", "--"]
    with jobs.start("resuming.finishes_on_attempt_2", launcher=[*retry, *hosts.launcher(f"-np 2 {places}")]) as job:
        wait_for_log(job, "ready", 2)
        wait_until(lambda: '"role": "out' not in jobs.command("status", "--json").stdout, str)
        hosts.drop("b")
        wait_until(lambda: job.process.poll() is not None, lambda: job.log)
        hosts.heal("b")  # so that Open MPI's daemon there learns of the end
        outcome = job.finish(LIMIT, grace=60)
    assert (outcome.status, outcome.survivors) == (0, []), outcome.log
    assert sorted(re.findall(r"attempt 2 on (\w+), blamed: b", outcome.log)) == ["a", "c"], outcome.log
    assert (jobs.folder / "hosts").read_text() == listed
    assert "1 lost host, on b. The job then finished." in jobs.command("report").stdout


@pytest.mark.slow
def test_a_blocked_link_leaves_local_protection(jobs, hosts):
    for host in "ac":
        hosts.drop(host, "tcp dport 20000-20010")
    with start(jobs, hosts, "healthy.works_on_request_then_hangs", ports="20000-20010") as job:
        wait_for_log(job, "under local protection")
        (jobs.folder / "go").touch()
        outcome = job.finish(LIMIT)._replace(reports=reports_on(hosts, "a", "b", "c"))
    assert outcome.log.count("survived") == 3
    assert_ended(outcome, "stuck", [1], frame="block_for_ever")


@pytest.mark.slow
def test_a_rank_that_is_killed_before_its_monitor_has_heard_the_others(jobs, hosts):
    hosts.drop("a", "tcp dport 20000-20010")
    program = "hangs.is_killed_while_the_others_are_outside_mpi"
    with start(jobs, hosts, program, ports="20000-20010", timeout="1h") as job:
        wait_for_log(job, "ready", 3)
        jobs.touch("go")
        outcome = job.finish(LIMIT)._replace(reports=reports_on(hosts, "a", "b", "c"))
    assert_ended(outcome, "crash", [0], status=killed_by(signal.SIGKILL))
