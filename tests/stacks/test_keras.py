"""hvdsafe.keras on each Keras that it supports."""

import pytest

from tests.jobs.harness import LIMIT, ROOT, assert_survived
from tests.stacks.versions import TENSORFLOW

pytestmark = pytest.mark.skipif(TENSORFLOW < (2, 11), reason="hvdsafe.keras needs Keras 2.11")
VICTIMS = ROOT / "tests/victims"


@pytest.mark.parametrize("optimizers", ["legacy", "current", "scaled"])
def test_it_is_enough_to_give_the_backup_to_rank_0(jobs, optimizers):
    outcome = jobs.run_program(VICTIMS / "keras_backup.py", optimizers, timeout=20)
    assert_survived(outcome, jobs)
    assert outcome.log.count("resumed to the same weights") == 2


@pytest.mark.slow
@pytest.mark.parametrize("part", "01234")  # all cases in one job would come close to its time limit
def test_keras_fit_gives_what_model_fit_gives(jobs, part):
    outcome = jobs.run_program(VICTIMS / "keras_differential.py", part, "5", timeout=20)
    assert_survived(outcome, jobs)
    assert outcome.log.count("all cases match") == 2
    assert "AutoGraph" not in outcome.log


def test_keras_fit_without_data_with_fillers_and_after_the_stop_signal(jobs):
    with jobs.launch(VICTIMS / "keras_edges.py", timeout=20, stop_signal="SIGUSR1") as job:
        outcome = job.finish(2 * LIMIT)  # TensorFlow may sleep for up to a minute as it frees an iterator
    assert_survived(outcome, jobs)
    assert outcome.log.count("all edges hold") == 2
    assert outcome.log.count("there was no data for this epoch") == 2
    assert outcome.log.count("the data repeats for ever") == 1
