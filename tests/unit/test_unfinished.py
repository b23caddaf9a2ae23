"""For how long the end of a failed job waits for a rank's work."""

import math

import pytest

from hvdsafe.diagnosis.unfinished import LateWorker, UnfinishedWork
from hvdsafe.model.samples import Counters, Kind
from tests.unit.states import state

LOOK = 0.25
WRITES, PRINTS = Counters(written=100_000, write_calls=1), Counters(written=50_000, write_calls=500)
COMPUTES, SENDS = Counters(cpu=LOOK), Counters(sent=100_000)
SECTION = {"excused_until": 1000.0, "section": "save"}


def main(done=Counters(), **fields):  # noqa: B008 - it is a tuple
    return LateWorker(100, Kind.PYTHON, "main", done, **fields)


def child(done=Counters(), **fields):  # noqa: B008
    return LateWorker(7, Kind.CHILD, "upload", done, **fields)


def wait_for(worker, *situation, works_until=math.inf, **fields):
    work, now = UnfinishedWork(0.0, exit_timeout=300), 0.0
    while True:
        now += LOOK
        workers = [worker if now <= works_until else worker._replace(done=Counters())]
        found = work.judge(now, state(0, now, *situation, **fields), workers)
        if found is None or found.given_up:
            return now, found is not None


@pytest.mark.parametrize(
    ("worker", "situation", "fields"),
    [
        (main(COMPUTES), ["python"], {}),
        (main(PRINTS), ["python"], {}),
        (main(waits_for_disk=True), ["python"], {}),
        (main(COMPUTES), ["barrier"], SECTION),
        (main(SENDS), ["allreduce"], {}),
        (main(COMPUTES, waits_for_ranks=True), ["python", "exiting"], {}),
        (child(COMPUTES), ["python"], {}),
        (child(), ["python", "finished"], {}),
        (child(is_detached=True), ["python", "crashed"], {}),
    ],
)
def test_what_is_no_save_gets_one_look(worker, situation, fields):
    assert wait_for(worker, *situation, **fields) == (1.0, False)


@pytest.mark.parametrize(
    ("worker", "situation", "fields"),
    [
        (main(WRITES), ["python"], {}),
        (main(SENDS), ["python"], {}),
        (main(COMPUTES), ["python"], SECTION),
        (main(COMPUTES), ["python", "exiting"], {}),
        (LateWorker(5, Kind.NATIVE, "pool", WRITES), ["allreduce"], {}),
        (child(SENDS), ["python", "crashed"], {}),
        (child(COMPUTES, is_detached=True), ["python", "finished"], {}),
    ],
)
def test_work_is_awaited_while_it_is_seen_and_up_to_the_limit(worker, situation, fields):
    assert wait_for(worker, *situation, works_until=50, **fields)[0] == 60
    assert wait_for(worker, *situation, **fields) == (300, True)


def test_a_section_that_writes_has_its_own_limit():
    assert wait_for(main(WRITES), **SECTION) == (1000, True)


def test_a_native_thread_that_spins_does_not_hold_up_an_exit():
    assert wait_for(LateWorker(5, Kind.NATIVE, "nccl", COMPUTES), "python", "exiting") == (10, True)


@pytest.mark.parametrize(("worker", "place"), [(main(COMPUTES), "python"), (child(waits_for_disk=True), "allreduce")])
def test_a_file_that_is_still_open_shows_a_save_that_writes_no_bytes_for_now(worker, place):
    work = UnfinishedWork(0.0, exit_timeout=300)
    found = [work.judge(now, state(0, now, place), [worker], "ck.tmp") for now in range(1, 60)]
    assert all(one is not None and one.what and not one.given_up for one in found)
