"""Which waits prove a deadlock, and which only look like one."""

import math

import pytest
from hypothesis import given

from hvdsafe.diagnosis import deadlock
from hvdsafe.diagnosis.roles import Job
from hvdsafe.model.evidence import Evidence, PythonFrame, PythonThread
from hvdsafe.model.state import Call, CallState, Count, Doing, Waiting
from tests.unit.states import LIMITS, changed, situations, state
from tests.unit.states import job as states_of
from tests.unit.test_leader import STACKS, Simulation

NOW = 61.0
_IN_TORCH = (*STACKS.main_frames, PythonFrame("/site-packages/torch/distributed/distributed_c10d.py", 1, "barrier"))
BLOCKED = Evidence(python=(PythonThread("MainThread", True, 1, _IN_TORCH),))


def waits(rank, name, *counts, now=NOW, **fields):
    return state(rank, now, "allreduce", name=name, counts=tuple(Count(*count) for count in counts), **fields)


def in_backward(rank, begun, **fields):
    return waits(rank, "backward() with DDP's all_reduce", ("a", begun), doing=Doing.CALL, **fields)


def on_gpu(rank, signature, group="a"):
    return state(rank, NOW, calls=(Call(group, "0-1", 7, signature, "", CallState.RUNNING, signature),), is_queued=True)


def owing(*owed, names=("a", "b")):
    inspector = {"stall": tuple((str(rank), tensors) for rank, tensors in enumerate(owed) if tensors), "stall_at": 60.0}
    return [waits(0, f'allreduce "{names[0]}"', **inspector), waits(1, f'allreduce "{names[1]}"')]


def crossed(now=NOW):
    return [
        waits(0, "barrier", ("a", 5, True), ("b", 4), now=now),
        waits(1, "barrier", ("a", 4), ("b", 5, True), now=now),
    ]


PROVED = {
    "groups in different orders": crossed(),
    "another kind in the same place": [
        waits(0, "barrier", ("a", 5, True)),
        waits(1, "all_reduce of 2", ("a", 5, True)),
    ],
    "a skipped backward pass": [in_backward(0, 5), waits(1, "barrier", ("a", 5, True))],
    "a vote against a collective": [
        waits(0, "barrier", ("a", 5, True)),
        state(1, NOW, "barrier", name="vote", counts=(Count("a", 4),)),
    ],
    "tensors that each rank owes": owing("allreduce.b", "allreduce.a"),
    "different calls on the GPUs": [on_gpu(0, "broadcast"), on_gpu(1, "all_reduce")],
}
NOT_PROVED = {
    "different names alone": [waits(0, 'allreduce "a"'), waits(1, 'allreduce "b"')],
    "other tensors are owed": owing("allreduce.x", "allreduce.y"),
    "only one side's tensor is owed": owing("", "allreduce.a"),
    "the same kind": [waits(0, "all_reduce of 2", ("a", 5, True)), waits(1, "all_reduce of 4", ("a", 5, True))],
    "a rank that shadows DDP": [in_backward(0, 5), waits(1, "all_reduce of 2", ("a", 5, True))],
    "a backward pass at work": [in_backward(0, 5, waiting=Waiting.OPAQUE), waits(1, "barrier", ("a", 5, True))],
    "GPUs in different groups": [on_gpu(0, "broadcast"), on_gpu(1, "all_reduce", group="b")],
    "a third rank in Python": [*crossed(), state(2, NOW)],
    "too early": crossed(now=59.0),
}


def is_proved(states, limits=LIMITS):
    return deadlock.by_collectives(Job(states[0].seen_at, states, limits)) is not None


@pytest.mark.parametrize("case", [*PROVED, *NOT_PROVED])
def test_the_cases(case):
    assert is_proved({**PROVED, **NOT_PROVED}[case]) == (case in PROVED)


@pytest.mark.parametrize(
    "doubt",
    [{"has_section": True}, {"has_open_calls": True}, {"background": True}, {"wait_limit": 90.0}, {"seen_at": 0}],
)
def test_any_doubt_on_one_rank_leaves_the_job_to_its_timeout(doubt):
    first, second = crossed()
    assert not is_proved([first, changed(second, **doubt)])


def test_a_job_without_a_timeout_is_not_ended():
    assert not is_proved(crossed(), LIMITS._replace(timeout=math.inf))


@given(situations)
def test_nothing_is_proved_without_counts_or_names(where):
    assert not is_proved([changed(found, seen_at=NOW) for found in states_of(NOW, *where)])


def beside(*files, function="run"):
    frames = tuple(PythonFrame(f"/lib/python3.11/{file}", 1, function) for file in ("threading.py", *files))
    return Evidence(python=(*BLOCKED.python, PythonThread("other", False, 1, frames)))


@pytest.mark.parametrize(
    ("evidence", "ends_at"),
    [
        (BLOCKED, 60),
        (STACKS, 600),  # the program's own wait, which may have a timeout
        (beside("site-packages/tqdm/_monitor.py", "threading.py"), 60),
        (beside("concurrent/futures/thread.py", function="_worker"), 60),
        (beside("concurrent/futures/thread.py"), 600),  # in a native task, with another one queued
        (beside("multiprocessing/pool.py", "multiprocessing/connection.py"), 600),  # it runs callbacks
        (beside("threading.py"), 600),  # a timer
        (beside("concurrent/futures/thread.py", "site-packages/torch/distributed/checkpoint/filesystem.py"), 600),
        (Evidence(), 600),
    ],
)
def test_the_end_comes_early_only_if_no_other_thread_could_supply_a_collective(evidence, ends_at):
    simulation = Simulation(crossed)
    simulation.evidence = evidence
    assert ends_at <= simulation.run(700).now < ends_at + 4 and simulation.reports[0]["cause"] == "mismatch"
    assert bool(simulation.said) == (ends_at == 600)


def test_under_warn_it_is_reported_once():
    simulation = Simulation(crossed, action="warn")
    simulation.evidence = BLOCKED
    assert len(simulation.run(100).reports) == len(simulation.run(2000).reports) == 1
