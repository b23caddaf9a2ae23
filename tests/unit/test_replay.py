"""Replays the samples of real jobs with all their company, at the default limits. tests/record_samples.py made them."""

import gzip
import itertools
import json
from pathlib import Path

import pytest

from hvdsafe.diagnosis import waiting, work
from hvdsafe.diagnosis.liveness import LivenessTracker
from hvdsafe.diagnosis.roles import Job
from hvdsafe.diagnosis.rules import diagnose
from hvdsafe.model.samples import Sample, Sensor, Sleep
from hvdsafe.model.state import Waiting
from hvdsafe.model.verdict import Verdict
from hvdsafe.util import codec
from tests.unit.cases import CASES, SEQUENCES, strongest
from tests.unit.states import LIMITS, state

FOLDER = Path(__file__).parents[1] / "data/samples"
BLOCKED = {
    "stuck",
    "gil",
    "input_stall",
    "sleep",
    "take_a_lock_twice",
    "receive_nothing",
    "await_a_sleeping_child",
    "await_an_idle_server",
}
NATIVE = {"native", "native_with_the_gil", "native_pool", "spin_on_a_lock", "spin_in_cuda"}
ENDLESS = {"loop", "print_and_sleep", "print_a_lot", "log_a_lot", "read_again_and_again"}
ADVANCING = {
    "write",
    "fill_memory",
    "upload",
    "download",
    "join_a_writer",
    "await_an_upload",
    "await_a_downloading_child",
    "read_a_memory_map",
}
RECORDED = {path.name.split(".")[0] for path in FOLDER.iterdir()}
WARNING_IS_NEAR = 15


def recorded(event):
    return [
        codec.decode(Sample, data) for data in json.loads(gzip.decompress((FOLDER / f"{event}.json.gz").read_bytes()))
    ]


def replay(samples, until, others="barrier"):
    """Goes on with the steady part of a recording until the job is ended or examined. Returns when and how."""
    times = itertools.accumulate(sample.seconds for sample in samples)
    steady = [sample for sample, at in zip(samples, times) if at > 2 * WARNING_IS_NEAR]
    judge, tracker, now = waiting.StallJudge(), LivenessTracker(0.0), 0.0
    for sample in itertools.chain(samples, itertools.cycle(steady)):
        now += sample.seconds
        for at, finding in judge.judge(now, sample):
            if finding.waiting is not Waiting.BLOCKED:
                tracker.note_work(at, finding)
        own = state(0, now, liveness=tracker.liveness(now, 0.0, False, judge.spins, hold=30))
        other = state(1, now, others) if others else own._replace(rank=1)
        decision = diagnose(Job(now, [own, other], LIMITS))
        if isinstance(decision, Verdict) or decision.to_examine or now > until:
            return now, decision, own.liveness


@pytest.mark.parametrize("event", sorted(BLOCKED))
def test_a_blocked_rank_ends_the_job_at_timeout(event):
    now, decision, _ = replay(recorded(event), until=700)
    assert 600 <= now < 600 + 2 * WARNING_IS_NEAR and decision.culprits == (0,) and not decision.final


@pytest.mark.parametrize("event", sorted(NATIVE))
def test_native_code_is_examined_at_timeout_and_not_ended_unseen(event):
    now, decision, _ = replay(recorded(event), until=700)
    assert 600 <= now < 600 + 2 * WARNING_IS_NEAR and decision.to_examine == (0,)


@pytest.mark.parametrize("event", sorted(RECORDED - BLOCKED - NATIVE - ENDLESS - {"runaway_regex"}))
def test_work_is_spared_with_its_reason(event):
    _, decision, liveness = replay(recorded(event), until=700)
    assert decision.working == (0,) and liveness.reason in decision.reason
    assert (liveness.waiting is Waiting.ADVANCING) == (event in ADVANCING)


@pytest.mark.parametrize("event", sorted(ENDLESS))
def test_a_loop_on_all_ranks_ends_at_busy_timeout(event):
    now, decision, _ = replay(recorded(event), until=7300, others=None)
    assert 7200 <= now < 7200 + 2 * WARNING_IS_NEAR and (decision.cause.value, decision.culprits) == ("late", (0, 1))


def in_a_sandbox(sample):
    workers = [
        worker._replace(
            sleep=Sleep.UNKNOWN, got_messages=False, done=worker.done._replace(sent=0, received=0, messages=0)
        )
        for worker in sample.workers
    ]
    return sample._replace(workers=workers, missing=(Sensor.SOCKETS, Sensor.SLEEPS))


@pytest.mark.parametrize("event", ["stuck", "sleep", "take_a_lock_twice", "receive_nothing", "await_a_sleeping_child"])
def test_missing_sensors_do_not_delay_a_plain_hang(event):
    assert replay(list(map(in_a_sandbox, recorded(event))), until=700)[1].culprits == (0,)


@pytest.mark.parametrize("factor", [0.2, 5])
@pytest.mark.parametrize(
    ("module", "name"),
    [(module, name) for module in (work, waiting) for name in vars(module) if name.isupper()],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_constant_decides_some_case(monkeypatch, module, name, factor):
    monkeypatch.setattr(module, name, getattr(module, name) * factor)
    cases = [*(([sample], expected) for sample, expected in CASES.values()), *SEQUENCES.values()]
    assert any(strongest(*samples) is not expected for samples, expected in cases)
