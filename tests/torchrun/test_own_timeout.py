"""PyTorch's own timeout fires before hvdsafe's."""

import pytest

from tests.jobs.harness import assert_ended, assert_survived


@pytest.mark.portable
def test_the_missing_rank_is_named_and_not_those_that_raised(run):
    # The end waits for the receiver of the event, and meanwhile the ranks that raised exit by themselves.
    outcome = run("fails", "block_for_ever", 1, 8, ranks=3, timeout="1h", notify_command="sleep 3")
    report = assert_ended(outcome, "stuck", [1], status=1, frame="block_for_ever")
    assert "own timeout passed on rank" in report["why"]
    assert outcome.log.count("warning: the process group's own timeout of 8s") == 1
    assert "rank      : 1 " in outcome.log[outcome.log.index("Root Cause") :], outcome.log


@pytest.mark.parametrize("handling", ["exits", "raises another"])
def test_a_working_rank_is_late_and_was_warned_of(run, handling):
    outcome = run("outlasts_pytorchs_timeout", handling)
    assert_ended(outcome, "late", [1], status=1, frame="compute")
    assert outcome.log.count("for rank 1, which hvdsafe would spare") == 1


def test_in_init(run):
    assert_ended(run("never_reaches_init", startup_timeout=30), "init_timeout", [1], status=1)


def test_a_program_may_catch_it_and_go_on(run, jobs):
    outcome = run("catches_a_timeout_and_goes_on")
    assert_survived(outcome, jobs)
    assert "caught" in outcome.log
