"""From timed steps to the slow rank, on a simulated clock."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdsafe.diagnosis import slowness
from hvdsafe.diagnosis.roles import Job
from hvdsafe.diagnosis.slow_spells import SlowSpells
from hvdsafe.metrics import figures
from hvdsafe.model.state import Device, Pace
from hvdsafe.monitor.watch.procfs import ThreadTime
from hvdsafe.monitor.watch.recent_past import RecentPast
from hvdsafe.monitor.watch.step_times import StepTimes, lone_step
from hvdsafe.record.layout import StepTime
from tests.unit.states import LIMITS, job, state

WARN_AFTER = 60


def simulate(work, ranks=3, seconds=240, device=lambda rank, share: Device(), queued=lambda rank: 0.0):
    """`work(rank, now)` gives the part of a step that a rank spends time in, and how much. Yields each change."""
    now, number, spells, changes = 0.0, 0, SlowSpells(), []
    clocks = [lambda rank=rank: {1: ThreadTime(now, now * queued(rank))} for rank in range(ranks)]
    trackers = [StepTimes(clock) for clock in clocks]
    while now < seconds:
        spent = [work(rank, now) for rank in range(ranks)]
        total = max(length for _, length in spent) + 0.02
        now, number, states = now + total, number + 1, []
        for rank, (part, length) in enumerate(spent):
            step = StepTime(number, total, *[0.0] * 8)
            if part in ("python", "input", "compute"):
                step = step._replace(waiting=total - length, **{part: length})
            else:
                step = step._replace(shared=total, **({part: length} if part in StepTime._fields else {}))
            gpu = device(rank, length / total)
            trackers[rank].update(now, [step], WARN_AFTER, gpu, ())
            states.append(state(rank, now, split=trackers[rank].split)._replace(device=gpu))
        change = spells.update(now, states, WARN_AFTER) if number % 3 == 0 else None
        changes += [(now, change)] if change else []
    return changes


def slower(part, factor=1.2, slow=(1,), since=70, until=1e9):
    return lambda rank, now: (part, factor if rank in slow and since <= now < until else 1.0)


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        ("python", "python"),
        ("input", "input"),
        ("compute", "compute"),
        ("shared_cpu", "compute"),
        ("generators", "input"),
        ("functions", "python"),
    ],
)
def test_a_rank_that_is_a_fifth_slower_is_named_once_with_its_cost_and_reason(part, reason):
    ((at, change),) = simulate(slower(part))
    assert (change.ranks, change.reason) == ((1,), reason) and change.cost == pytest.approx(0.164, abs=0.01)
    assert 0.8 * WARN_AFTER < at - 70 < 1.5 * WARN_AFTER


@pytest.mark.parametrize(("throttling", "reason"), [((), "compute"), (("power cap",), "throttled_gpu")])
def test_on_gpus_their_use_decides(throttling, reason):
    def device(rank, share):
        return Device(gpu_use=round(100 * share), gpu_throttling=throttling if rank == 1 else ())

    assert [(change.ranks, change.reason) for _, change in simulate(slower("gpu"), device=device)] == [((1,), reason)]


def test_a_rank_that_waits_for_a_core_has_a_busy_host():
    ((_, change),) = simulate(slower("python", slow=(2, 3)), ranks=8, queued=lambda rank: 0.2 * (rank in (2, 3)))
    assert (change.ranks, change.reason) == ((2, 3), "busy_host")


@pytest.mark.parametrize("work", [slower("unseen", 1.5, since=150), slower("python", 1.5, (0, 1, 2), since=150)])
def test_without_evidence_the_job_has_slowed_and_nobody_is_named(work):
    ((_, change),) = simulate(work, seconds=400)
    assert change.is_slow and change.ranks == () and "the job has slowed" in change.headline


def test_a_spell_ends_and_the_next_must_last_longer():
    def work(rank, now):
        return "python", 1.5 if rank == 1 and now % 400 < 200 else 1.0

    changes = simulate(work, seconds=700)
    assert [change.is_slow for _, change in changes] == [True, False, True, False]
    assert changes[2][0] - 400 > changes[0][0] + WARN_AFTER / 2


def test_a_short_spell_is_not_told():
    assert simulate(slower("python", 2.0, until=70 + WARN_AFTER / 2)) == []


@settings(max_examples=30)
@given(
    st.integers(0, 1000),
    st.integers(2, 6),
    st.floats(0, 0.9),
    st.integers(4, 50),
    st.sampled_from(["python", "shared_cpu", "generators"]),
)
def test_uneven_steps_and_a_validating_rank_name_nobody(seed, ranks, unevenness, validates_every, part):
    chance = random.Random(seed)

    def work(rank, now):
        validation = 3.0 if rank == 0 and chance.randrange(validates_every) == 0 else 0.0
        return part, 0.5 * (1 + chance.uniform(-unevenness, unevenness)) + validation

    assert not any(change.ranks for _, change in simulate(work, ranks))


def named_on_shared_cores(queued, validates_every, validation):
    """Each rank's compiled step needs 0.6 s of a core and waits `queued[rank]` for it. Rank 0 validates unhindered."""
    now, named, spent = 0.0, set(), [ThreadTime(0.0, 0.0)] * 2
    trackers = [StepTimes(lambda rank=rank: {1: spent[rank]}) for rank in range(2)]
    for number in range(1, 400):
        pause = validation if number % validates_every == 0 else 0.0
        total = 0.6 + max(queued) + pause
        now += total
        for rank, alone in enumerate([pause, 0.0]):
            spent[rank] = ThreadTime(spent[rank].ran + 0.6 + alone, spent[rank].queued + queued[rank])
            step = StepTime(number, total, *[0.0] * 8)._replace(compute=alone, shared=total - alone, shared_cpu=0.6)
            trackers[rank].update(now, [step], WARN_AFTER, Device(), ())
        found = slowness.find([state(rank, now, split=tracker.split) for rank, tracker in enumerate(trackers)])
        named |= {(found.ranks, found.reason.value)} if found else set()
    return named


@pytest.mark.parametrize(("validates_every", "validation"), [(3, 25), (7, 3), (7, 25), (20, 10), (60, 25), (100, 100)])
def test_a_validating_rank_does_not_make_its_peer_look_short_of_a_core(validates_every, validation):
    assert named_on_shared_cores([0.4, 0.4], validates_every, validation) == set()


@pytest.mark.parametrize(("validates_every", "validation"), [(20, 10), (60, 25), (100, 100)])
def test_a_rank_that_is_short_of_a_core_is_named_beside_a_validating_rank(validates_every, validation):
    assert named_on_shared_cores([0.1, 0.4], validates_every, validation) == {((1,), "busy_host")}


def test_a_large_job_shows_few_ranks_in_its_metrics_and_those_that_stand_out_among_them():
    states = job(100, *["allreduce"] * 700, "python", *["allreduce"] * 299)
    shown = figures.of_job(Job(100, states, LIMITS), slow=(900,))
    ranks = {rank["rank"]: rank for rank in shown["ranks"]}
    assert len(ranks) == figures.MOST_RANKS and ranks[900]["slow"] and ranks[700]["state"] == "working"
    assert shown["states"] == {"waiting": 999, "working": 1} and shown["no_progress_seconds"] == 100


@pytest.mark.parametrize(("factor", "named"), [(3.0, [(1,)]), (1.0, [])])
@pytest.mark.parametrize("seed", range(5))
def test_ranks_that_step_alone_are_compared_by_their_rates(factor, named, seed):
    draw, spells, changes = random.Random(seed), SlowSpells(), []
    pasts, next_steps, counts = [RecentPast() for _ in range(3)], [0.0] * 3, [0] * 3
    for now in range(0, 1200, 2):
        states = []
        for rank, past in enumerate(pasts):
            while next_steps[rank] <= now:
                counts[rank], finished_at = counts[rank] + 1, next_steps[rank]
                next_steps[rank] += draw.uniform(0.3, 1.2) * (factor if rank == 1 else 1)
                if next_steps[rank] > now:
                    past.note_step(finished_at, counts[rank])
            states.append(state(rank, now, lone_step=lone_step(past, now, WARN_AFTER, Pace(progress_at=now))))
        changes += filter(None, [spells.update(now, states, WARN_AFTER)])
    assert [change.ranks for change in changes] == named
    assert all(0.15 < change.cost < 0.3 for change in changes)
