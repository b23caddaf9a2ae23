"""Uneven data, early stopping and the examples."""

import re
import signal
from pathlib import Path

import pytest

from tests.jobs.harness import LIMIT, ROOT, assert_ended, assert_survived, ranks, wait_for_log

HERE = Path(__file__).parent


@pytest.mark.portable
def test_all_ranks_take_the_same_steps_and_get_the_same_answers(jobs):
    outcome = jobs.run_program(HERE / "uneven_properties.py", ranks=3, timeout=20)
    assert_survived(outcome, jobs)
    assert outcome.log.count("all cases hold") == 3
    assert outcome.log.count("goes unused") == 1


def test_longest_gives_the_weights_of_one_process(jobs):
    outcome = jobs.run_program(HERE / "uneven_weights.py", ranks=3, timeout=20)
    assert_survived(outcome, jobs)
    assert outcome.log.count("all weights match") == 3


def test_an_error_in_one_iterator_is_that_rank_s_exception(jobs):
    script = """
        hvdsafe.init()
        for _ in hvdsafe.iterate(raise_an_error() if (rank, index) == (1, 2) else index for index in range(5)):
            train(1)
    """
    assert_ended(jobs.run(script, timeout="1h"), "exception", [1], status=1, frame="raise_an_error")


def test_an_error_in_the_loop_s_body_does_not_wait_for_a_vote(jobs):
    script = """
        hvdsafe.init()
        for index in hvdsafe.iterate(range(5)):
            raise_an_error() if (rank, index) == (0, 2) else train(1)
    """
    assert_ended(jobs.run(script, timeout="1h"), "exception", [0], status=1, frame="raise_an_error")


def test_a_signal_to_one_rank_stops_all_on_the_same_step(jobs):
    script = """
        import itertools
        hvdsafe.init(stop_signal="USR1")
        tell("ready")
        loop = hvdsafe.iterate(itertools.count())
        steps = sum(train(1) or 1 for _ in loop)
        tell("saving after", steps, loop.epoch.stopped_by, bool(hvdsafe.agree(True)))
    """
    with jobs.start(script) as job:
        wait_for_log(job, "ready", 2)
        ranks(job)[1].send_signal(signal.SIGUSR1)
        outcome = job.finish(LIMIT)
    assert_survived(outcome, jobs)
    first, second = re.findall(r"saving after .*", outcome.log)
    assert first == second and first.strip().endswith("(1,) False")


@pytest.mark.parametrize("example", ["uneven_keras", "uneven_loop", "uneven_session"])
def test_the_example_learns(jobs, example):
    outcome = jobs.run_program(ROOT / f"examples/{example}.py", ranks=3, timeout=20)
    assert_survived(outcome, jobs)
    assert float(re.search(r"final loss ([\d.]+)", outcome.log)[1]) < 0.01


def test_the_demo(jobs):
    outcome = jobs.run_program(ROOT / "examples/train_text.py", "--hang-rank=1", ranks=3, timeout=4)
    assert "epoch=3" in assert_ended(outcome, "stuck", [1], frame="never_return")["where"]
    first, second = map(float, re.findall(r"loss ([\d.]+) over", outcome.log))
    assert second < first and "goes unused" in outcome.log
