"""When the event `finished` is true."""

import pytest

from hvdsafe.diagnosis import finish
from hvdsafe.diagnosis.roles import Job
from hvdsafe.model.state import Phase
from tests.unit.states import LIMITS, state

NOW = 100.0


def beside_rank_0(*place, **fields):
    return Job(NOW, [state(0, NOW, "python", "finished"), state(1, NOW, *place, **fields)], LIMITS)


@pytest.mark.parametrize(
    ("job", "has_ended_well"),
    [
        (beside_rank_0("python", "finished"), True),
        (beside_rank_0("python", "finished", signalled_at=1.0, signalled_step=10, step=500), True),
        (beside_rank_0("python", "finished", signalled_at=1.0, signalled_step=10, step=11, progress_at=2.0), False),
        (beside_rank_0("python", "finished", is_stopping=True), False),
        (beside_rank_0("python", "finished", status=3), False),
        (beside_rank_0("python", "raised"), False),
        (beside_rank_0("python", "lost"), False),
        (beside_rank_0("allreduce"), False),
    ],
)
def test_only_a_good_end_counts(job, has_ended_well):
    assert finish.has_ended_well(job) == has_ended_well


def test_a_rank_that_trains_on_keeps_it_open():
    assert finish.is_undecided(beside_rank_0()) and not finish.is_undecided(beside_rank_0("python", "finished"))


@pytest.mark.parametrize(
    ("job", "has_stragglers"),
    [
        (beside_rank_0(), True),
        (beside_rank_0(phase=Phase.INIT), True),
        (beside_rank_0("allreduce", "exiting"), True),
        (beside_rank_0("python", "exiting"), False),
        (beside_rank_0("python", "finished"), False),
        (beside_rank_0("python", "lost"), False),
    ],
)
def test_newer_news_is_awaited_of_a_rank_that_was_last_seen_training_or_waiting(job, has_stragglers):
    assert finish.has_stragglers(job) == has_stragglers
