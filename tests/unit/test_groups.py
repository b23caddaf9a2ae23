"""What the counts of process groups tell, also under NCCL and after PyTorch's own timeout."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdsafe.diagnosis import warnings
from hvdsafe.diagnosis.refine import refine
from hvdsafe.diagnosis.roles import Job, Role
from hvdsafe.model.causes import Cause
from hvdsafe.model.state import Count, Failure, Phase
from tests.unit.states import LIMITS, at_work, changed, state, verdict_on
from tests.unit.test_gpus import HUNG, IDLE, PENDING, WAITS

GLOO_TIMEOUT = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:129] Timed out waiting 300000ms for recv"
TIMED_OUT = {"failure": Failure.PEER_ERROR, "failure_text": GLOO_TIMEOUT, "failed_at": 300.0}


def member(rank, begun, place="python", now=600, **fields):
    """`begun` is the count of the one group, or maps groups to their counts."""
    counts = begun if isinstance(begun, dict) else {"all": begun}
    listed = tuple(Count(group, count, place == "allreduce") for group, count in counts.items())
    return state(rank, now, place, counts=listed, **fields)


def outcome(verdict):
    return verdict and (verdict.cause, verdict.culprits)


@settings(derandomize=True, max_examples=200)
@given(st.data(), st.integers(2, 6))
def test_the_ranks_that_are_behind_are_blamed_wherever_the_others_wait(data, size):
    behind = data.draw(st.sets(st.integers(0, size - 1), min_size=1, max_size=size - 1))
    own, waiting = st.sampled_from(["python", "step"]), st.sampled_from(["python", "step", "allreduce"])
    states = [
        member(rank, 7 + (rank not in behind), data.draw(own if rank in behind else waiting)) for rank in range(size)
    ]
    assert outcome(verdict_on(600, states)) == (Cause.STUCK, tuple(sorted(behind)))
    assert verdict_on(599, [changed(each, seen_at=599) for each in states]) is None


@pytest.mark.parametrize(("holds_the_gil", "culprits"), [(False, (0,)), (True, (0, 1))])
def test_a_rank_that_is_ahead_does_not_wait_while_it_holds_the_gil(holds_the_gil, culprits):
    states = [member(0, 7, changed_at_last_read=True), member(1, 8, changed_at_last_read=holds_the_gil)]
    assert verdict_on(600, states).culprits == culprits


@pytest.mark.parametrize(("is_stale", "role"), [(False, Role.WAITING), (True, Role.ON_ITS_OWN)])
def test_a_rank_that_computes_is_not_taken_to_wait_for_one_whose_count_may_be_stale(is_stale, role):
    job = Job(600, [member(0, 7, changed_at_last_read=is_stale), member(1, 8, **at_work(600))], LIMITS)
    assert job.roles[1] is role and bool(job.lags[0].shortfall) is not is_stale


def test_a_rank_that_waits_for_one_group_is_not_blamed_for_missing_another():
    states = [member(0, {"low": 2}), member(1, {"low": 1, "high": 5}), member(2, {"high": 4})]
    assert outcome(verdict_on(600, states)) == (Cause.STUCK, (2,))


def test_a_rank_with_a_collective_under_way_can_still_owe_a_vote():
    assert outcome(verdict_on(600, [member(0, 7, "barrier"), member(1, 8)])) == (Cause.STUCK, (1,))


def test_a_rank_with_a_collective_under_way_can_still_owe_a_message():
    receiving = state(1, 600, "allreduce", name="recv", counts=(Count("all", 7),))
    assert outcome(verdict_on(600, [member(0, 8), receiving, member(2, 8, "allreduce")])) == (Cause.STUCK, (0,))


def test_a_step_and_a_barrier_at_the_same_count_are_a_mismatch():
    states = [member(0, 8, "step"), member(1, 8, "step"), member(2, 8, "allreduce")]
    assert outcome(verdict_on(600, states)) == (Cause.MISMATCH, (2,))


def test_a_rank_that_ends_without_shutting_down_does_not_doom_another_group():
    states = [member(0, {"pair": 8}, "step", now=30), member(1, {"pair": 7}, now=30)]
    assert verdict_on(30, [*states, member(2, {}, trouble="vanished", now=30)]) is None


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ((IDLE, PENDING, PENDING), (Cause.STUCK, (0,))),
        ((IDLE, HUNG, HUNG), (Cause.STUCK, (0,))),
        ((HUNG, PENDING, PENDING), (Cause.UNKNOWN, ())),
        ((PENDING, PENDING, PENDING), (Cause.UNKNOWN, ())),
        ((WAITS, WAITS, HUNG), (Cause.UNKNOWN, ())),
    ],
)
def test_a_backend_whose_queue_is_not_known_convicts_no_gpu(found, expected):
    states = [member(rank, 7 if rank == 0 else 9, is_queued=True) for rank in range(3)]
    assert outcome(refine(verdict_on(600, states), Job(600, states, LIMITS), dict(enumerate(found)))) == expected


def test_under_nccl_a_collective_that_seems_to_finish_without_a_lost_rank_does_not_excuse_it():
    states = [member(0, 9, now=620, is_queued=True, synced_at=20.0), member(1, {}, trouble="lost", is_queued=True)]
    assert outcome(verdict_on(620, states)) == (Cause.UNREACHABLE, (1,))


@pytest.mark.parametrize(
    ("missing", "cause"),
    [
        ({}, Cause.STUCK),
        ({"progress_at": 299.0}, Cause.LATE),
        ({"trouble": "stopped"}, Cause.FROZEN),
        ({"trouble": "lost"}, Cause.UNREACHABLE),
        ({"died_at": 300.0, "status": -15}, Cause.STUCK),  # torchrun was quicker
        ({"trouble": "finished"}, Cause.EARLY_EXIT),
        ({"trouble": "crashed"}, Cause.CRASH),
    ],
)
def test_after_pytorchs_timeout_the_missing_rank_is_named(missing, cause):
    states = [member(0, 8, now=300, **TIMED_OUT), member(1, 8, "step", now=300), member(2, 7, now=300, **missing)]
    assert outcome(verdict_on(300, states)) == (cause, (2,))


@pytest.mark.parametrize(
    ("begun", "expected"), [(7, (Cause.STUCK, (1,))), (8, (Cause.UNKNOWN, ()))], ids=["behind", "level"]
)
def test_a_rank_that_nccls_watchdog_aborts_has_not_crashed(begun, expected):
    nccl = {"now": 300, "is_queued": True, "wait_limit": 300.0}
    states = [member(0, 8, died_at=300.0, status=-6, **nccl), member(1, begun, **nccl)]
    verdict = verdict_on(300, states)
    assert outcome(verdict) == expected
    assert outcome(refine(verdict, Job(300, states, LIMITS), {1: PENDING})) == (Cause.UNKNOWN, ())
    assert outcome(verdict_on(300, [changed(states[0], alive_at=290.0), states[1]])) == (Cause.CRASH, (0,))
    assert (
        outcome(verdict_on(300, [changed(states[0], alive_at=290.0, timeout_logged_at=285.0), states[1]])) == expected
    )


@pytest.mark.parametrize(
    "error",
    [
        "RuntimeError: Application timeout caused pair closure",
        "RuntimeError: [Rank 0]: Rank 1 failed to pass monitoredBarrier in 2000 ms",
        "DistBackendError: [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=8)",
    ],
)
def test_pytorchs_timeout_has_several_wordings(error):
    states = [member(0, 8, now=300, **{**TIMED_OUT, "failure_text": error}), member(1, 7, now=300)]
    assert outcome(verdict_on(300, states)) == (Cause.STUCK, (1,))


@pytest.mark.parametrize("error", ["RuntimeError: DataLoader timed out after 5 seconds", "TimeoutError: timed out"])
def test_other_timeouts_are_the_ranks_own_exceptions(error):
    raised = {"failure": Failure.EXCEPTION, "failure_text": error, "failed_at": 300.0}
    states = [member(0, 8, now=300, **raised), member(1, 7, now=300)]
    assert outcome(verdict_on(300, states)) == (Cause.EXCEPTION, (0,))


def test_a_timeout_that_is_caught_ends_nothing():
    caught = member(0, 8, now=300, last_error=GLOO_TIMEOUT, raised_at=300.0)
    assert verdict_on(300, [caught, member(1, 7, now=300)]) is None
    left = changed(caught, left_at=300.0, phase=Phase.FINALIZING)
    assert verdict_on(300, [left, member(1, 7, now=300, alive_at=300.0)]) is None


@pytest.mark.parametrize(
    ("limit", "now", "alive_at", "warns"),
    [(599, 1, 1, True), (600, 1, 1, False), (1800, 899, 899, False), (1800, 900, 900, True), (600, 400, 0, False)],
)
def test_the_warning_is_for_a_timeout_that_would_kill_a_spared_rank(limit, now, alive_at, warns):
    states = [member(0, 8, "allreduce", now, wait_limit=limit), member(1, 7, now=now, alive_at=alive_at)]
    assert bool(warnings.backend_timeout_warnings(Job(now, states, LIMITS))) == warns


def test_a_killed_rank_is_reported_even_if_torchrun_ends_the_rest_at_once():
    states = [state(0, 0.05, died_at=0.05, status=-15), state(1, 0.05, died_at=0.0, status=-9)]
    assert outcome(verdict_on(0.05, states)) == (Cause.CRASH, (1,))
