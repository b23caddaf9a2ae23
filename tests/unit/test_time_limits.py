"""The limits on a job that shows work and makes no progress."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdsafe.diagnosis.roles import Job
from hvdsafe.diagnosis.rules import diagnose
from hvdsafe.model.state import Phase, Waiting
from tests.unit.states import LIMITS, at_work, changed, job, places, state, verdict_on
from tests.unit.test_diagnosis import outcome


def opaque(rank, now, place="python", **fields):
    return state(rank, now, place, **{**at_work(now), **fields})


def advancing(rank, now, **fields):
    return opaque(rank, now, waiting=Waiting.ADVANCING, **fields)


@pytest.mark.parametrize(("place", "cause"), [("python", "late"), ("input", "input_stall")])
def test_opaque_work_ends_at_busy_timeout_though_no_rank_waits(place, cause):
    assert outcome(7199, [opaque(rank, 7199, place) for rank in range(2)]) is None
    assert outcome(7200, [opaque(rank, 7200, place) for rank in range(2)]) == (cause, [0, 1])


def test_advancing_work_ends_only_if_a_rank_waits():
    alone = [advancing(0, 1e6), advancing(1, 1e6)]
    assert outcome(1e6, alone) is None and "at the latest" not in diagnose(Job(1e6, alone, LIMITS)).reason
    assert outcome(7200, [advancing(0, 7200), state(1, 7200, "barrier")]) == ("late", [0])


def test_a_computation_after_a_long_download_gets_its_own_time():
    assert outcome(17000, [opaque(0, 17000, waiting_since=10000)]) is None
    assert outcome(17200, [opaque(0, 17200, waiting_since=10000)]) == ("late", [0])


@pytest.mark.parametrize("worker", [opaque, advancing])
def test_a_rank_that_only_prints_is_not_blamed_beside_one_that_works(worker):
    assert outcome(7200, [opaque(0, 7200, waiting=Waiting.POLLING), worker(1, 7200)]) == ("late", [1])


@given(st.lists(places, min_size=1, max_size=5), places, st.floats(600, 1e5))
def test_no_deadline_of_the_job_holds_against_native_code_that_has_not_been_examined(others, place, now):
    states = [*job(now, *others), state(len(others), now, place, spins=True, examined_at=-1.0)]
    assert verdict_on(now, states) is None
    assert diagnose(Job(now, states, LIMITS)).to_examine == (len(others),)
    assert verdict_on(now, [*states[:-1], changed(states[-1], examined_at=now + 0.001)]) is not None


@given(st.lists(st.tuples(st.booleans(), st.floats(0.1, 3)), min_size=1, max_size=5))
def test_all_ranks_found_computing_are_blamed_however_far_apart_their_examinations_end(examinations):
    limits, now = LIMITS._replace(timeout=2, busy_timeout=6), 10
    states = [opaque(0, now)]
    for rank, (computes, age) in enumerate(examinations, start=1):
        found = at_work(now - age - 0.1) if computes else {}
        states.append(state(rank, now, spins=True, examined_at=now - age, **found))
    computing = [rank for rank, (computes, _) in enumerate(examinations, start=1) if computes]
    assert list(diagnose(Job(now, states, limits)).culprits) == [0, *computing]


def test_work_in_mpi_finalize_counts_once_all_ranks_are_there():
    tearing_down = opaque(0, 300, trouble="finished", spins=True)
    assert outcome(300, [tearing_down, state(1, 300, trouble="finished")]) is None
    assert outcome(300, [tearing_down, state(1, 300, phase=Phase.EXITING)]) == ("exit_timeout", [1])


@pytest.mark.parametrize(
    ("fields", "is_told"),
    [({}, True), ({"alive_at": 5}, False), ({"excused_at": 600}, False), ({"progress_at": 300}, False)],
    ids=["at work", "long ago", "declared", "making progress"],
)
def test_who_is_said_to_be_spared(fields, is_told):
    states = [state(0, 600, "barrier"), changed(opaque(1, 600), **fields)]
    spared = diagnose(Job(600, states, LIMITS))
    told = spared.reason if spared.working else ""
    assert ("rank 1: it is computing in Python" in told and "in 1h50m at the latest" in told) if is_told else not told
