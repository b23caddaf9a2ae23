"""Uneven data, early stopping and the examples."""

import re
import signal

import pytest

from tests.jobs.harness import LIMIT, ROOT, assert_ended, assert_survived, ranks, wait_for_log

VICTIMS = ROOT / "tests/victims"


@pytest.mark.portable
def test_all_ranks_take_the_same_steps_and_get_the_same_answers(jobs):
    outcome = jobs.run_program(VICTIMS / "uneven_properties.py", ranks=3, timeout=20)
    assert_survived(outcome, jobs)
    assert outcome.log.count("all cases hold") == 3
    assert outcome.log.count("goes unused") == 1


@pytest.mark.slow
def test_longest_gives_the_weights_of_one_process(jobs):
    outcome = jobs.run_program(VICTIMS / "uneven_weights.py", ranks=3, timeout=20)
    assert_survived(outcome, jobs)
    assert outcome.log.count("all weights match") == 3


@pytest.mark.parametrize("place", ["data", "body"])
def test_an_error_in_the_loop_is_that_rank_s_exception_and_waits_for_no_vote(jobs, place):
    outcome = jobs.run("healthy.raises_in_the_loop", place, timeout="1h")
    assert_ended(outcome, "exception", [1], status=1, frame="raise_an_error")


@pytest.mark.portable
def test_five_ranks_hear_every_ballot_also_after_an_interrupted_vote(jobs):
    assert_survived(jobs.run("healthy.votes_in_every_way", ranks=5, timeout=20), jobs)


def test_only_tensorflow_s_out_of_range_error_is_the_end_of_the_data(jobs):
    outcome = jobs.run("healthy.has_its_own_out_of_range_error", timeout="1h")
    assert "the label is out of range" in assert_ended(outcome, "exception", [1], status=1)["why"]


def test_a_signal_to_one_rank_stops_all_on_the_same_step(jobs):
    with jobs.start("healthy.stops_on_a_signal") as job:
        wait_for_log(job, "ready", 2)
        ranks(job)[1].send_signal(signal.SIGUSR1)
        outcome = job.finish(LIMIT)
    assert_survived(outcome, jobs)
    first, second = re.findall(r"saving after .*", outcome.log)
    assert first == second and first.strip().endswith("(1,) False")


@pytest.mark.slow
@pytest.mark.parametrize("example", ["uneven_keras", "uneven_loop", "uneven_session"])
def test_the_example_learns(jobs, example):
    outcome = jobs.run_program(ROOT / f"examples/{example}.py", ranks=3, timeout=20)
    assert_survived(outcome, jobs)
    assert float(re.search(r"final loss ([\d.]+)", outcome.log)[1]) < 0.01


@pytest.mark.slow
def test_the_demo(jobs):
    outcome = jobs.run_program(ROOT / "examples/train_text.py", "--hang-rank=1", ranks=3, timeout=4)
    assert "epoch=3" in assert_ended(outcome, "stuck", [1], frame="never_return")["where"]
    first, second = map(float, re.findall(r"loss ([\d.]+) over", outcome.log))
    assert second < first and "goes unused" in outcome.log
