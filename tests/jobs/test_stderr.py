"""stderr behaves as it does without hvdsafe, whatever happens to hvdsafe's processes."""

import contextlib
import re

import psutil
import pytest

from hvdsafe.util.linux import HELPER_NAME
from tests.jobs.harness import LIMIT, assert_ended, assert_survived, monitors, relays, wait_for_log, wait_until


def in_shell(script):
    return ["sh", "-c", script, "sh"]


@pytest.mark.parametrize("redirection", [">log 2>&1", "2>&1 | cat >log"])
def test_both_streams_stay_whole_and_in_order(jobs, redirection):
    outcome = jobs.run("stderr.alternates_between_streams", launcher=in_shell(f'"$@" {redirection}'))
    assert_survived(outcome, jobs)
    lines = (jobs.folder / "log").read_text().splitlines()
    assert lines == ["ready", *(f"line {number}" for number in range(20000))]


def test_a_log_file_can_be_synced(jobs):
    assert_survived(jobs.run("stderr.syncs_its_log", launcher=in_shell('"$@" 2>log')), jobs)
    assert (jobs.folder / "log").read_text() == "written\n"


@pytest.mark.parametrize("redirection", ["2>>log", "2>&1 | cat >>log"])
def test_last_words_are_read_from_a_file_and_from_a_pipe(jobs, redirection):
    (jobs.folder / "log").write_text("F old.cc:1] Check failed: an earlier job\n")
    outcome = jobs.run("stderr.crashes_with_last_words", launcher=in_shell(f'"$@" {redirection}'))
    outcome = outcome._replace(log=(jobs.folder / "log").read_text())
    assert "the batch is empty" in assert_ended(outcome, "crash", [0], status=(0, 134), frame="crashes_with")["why"]


def test_the_end_of_the_log_waits_for_a_reader_that_pauses(jobs):
    reader = '"$@" 2>&1 >/dev/null | { until [ -e read ]; do sleep 0.05; done; cat >log; }'
    with jobs.start("stderr.ends_while_its_reader_pauses", launcher=in_shell(reader), timeout="1h") as job:
        jobs.wait_for_file("written")
        wait_until(lambda: not monitors(job), lambda: "the monitor to leave")
        jobs.touch("read")
        assert_survived(job.finish(LIMIT), jobs)
    assert (jobs.folder / "log").read_text() == "." * 99_999 + "\nthe end\n"


@pytest.mark.portable
@pytest.mark.parametrize(
    ("helpers", "act"), [(monitors, "suspend"), (monitors, "kill"), (relays, "suspend"), (relays, "kill")]
)
def test_a_rank_that_holds_the_gil_can_write_and_mpirun_exits(jobs, helpers, act):
    with jobs.start("stderr.floods_while_it_holds_the_gil", ranks=1, timeout="1h") as job:
        wait_for_log(job, "ready")
        (helper,) = helpers(job)
        getattr(helper, act)()
        jobs.touch("go")
        outcome = job.finish(LIMIT)
    assert (outcome.status, outcome.survivors) == (0, []), outcome.log[-2000:]
    assert len(re.findall("an Error in a line", outcome.log)) == 100_000 and "the end" in outcome.log


def started_relays(job):
    with contextlib.suppress(psutil.NoSuchProcess):  # the one that only starts it
        return [found for found in relays(job) if found.name() == HELPER_NAME]


def test_the_relay_is_replaced_however_often_it_is_killed(jobs):
    with jobs.start("stderr.floods_while_it_holds_the_gil", ranks=1, timeout="1h") as job:
        wait_for_log(job, "ready")
        for _ in range(7):
            wait_until(lambda: started_relays(job), lambda: "a new relay")
            (relay,) = started_relays(job)
            relay.kill()
            wait_until(lambda: relay not in relays(job), lambda: "its end")  # noqa: B023 - it is called at once
        jobs.touch("go")
        outcome = job.finish(LIMIT)
    assert outcome.status == 0 and "the end" in outcome.log, outcome.log[-2000:]


def test_a_rank_that_has_lost_its_relay_and_its_monitor_for_good_can_write(jobs):
    with jobs.start("stderr.floods_once_unprotected", ranks=1, timeout="1h") as job:
        wait_for_log(job, "cannot restart")
        for helper in monitors(job) + relays(job):
            helper.kill()
        jobs.touch("go")
        outcome = job.finish(LIMIT)
    assert (outcome.status, outcome.survivors) == (0, []), outcome.log[-2000:]
    assert outcome.log.count(".") >= 1_000_000 and "the end" in outcome.log
