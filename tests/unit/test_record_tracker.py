"""The record's tracker on simulated time, fed by the real record."""

import json
import os
import random
import threading

import pytest

from hvdsafe.diagnosis.learning import Timing, Timings
from hvdsafe.diagnosis.waiting import Finding
from hvdsafe.errors import FileError, ForeignFileError
from hvdsafe.jobdir import snapshots, timings
from hvdsafe.model.state import Doing, Groups, Held, Phase, Process, RankState, Waiting
from hvdsafe.monitor.clock import AwakeClock
from hvdsafe.monitor.watch.record_tracker import RecordTracker
from hvdsafe.options import Options, resolve
from hvdsafe.record import layout
from hvdsafe.record.layout import Activity
from hvdsafe.record.reader import Reader
from hvdsafe.record.writer import Recorder
from hvdsafe.util.text import pack_ranks
from tests.unit.states import state, verdict_on
from tests.unit.test_reports import DATA

STEP = Activity(Doing.CALL, "tf.function step", layout.COLLECTIVE | layout.REDUCES)
TICK = 0.5


@pytest.mark.parametrize(("group_timeout", "allowance"), [(1800.0, 1800), (60.0, 600)])
def test_a_wait_for_an_unseen_server_gets_a_longer_timeout_of_the_process_group(group_timeout, allowance):
    simulation = Simulation()
    simulation.recorder.note_facts(groups=Groups(longest_wait_limit=group_timeout))
    simulation.call(STEP, 1)
    simulation.wait(1)
    simulation.tracker.allow_for_server()
    assert simulation.tracker.limit.allowance == allowance


def test_a_stored_sign_of_life_becomes_a_kind_of_waiting(tmp_path):
    stored = json.loads((DATA / "killed-job-1/rank-0.json").read_text())
    work = {"life": "sending", "evidence": 'its thread "up" is sending (9 MB/s)', "alive_at": 0.1, "advanced_at": 0.1}
    stored["states"][0].update(work, spins=True, examined_at=1.0)
    (tmp_path / "rank-0.json").write_text(json.dumps(stored))
    states = snapshots.read(tmp_path, now=0.0).states
    assert [states[rank].liveness.reason for rank in (0, 1)] == ["", work["evidence"]]


class Simulation:
    def __init__(self, **options):
        memory, self.recorder, self.now = bytearray(layout.SIZE), Recorder(), 0.0
        self.recorder.attach(memory)
        self.recorder.note_facts(phase=Phase.RUNNING)
        self.reader = Reader(memory)
        self.tracker, self.options = RecordTracker(self.now), Options(**resolve(options))
        self._next_tick, self.awaited = 0.0, ()

    def wait(self, seconds, is_alive=False, held=Held.NO):
        """Returns the verdict, if one comes."""
        end = self.now + seconds
        while self._next_tick <= end:
            self.now, self._next_tick = self._next_tick, self._next_tick + TICK
            if is_alive:
                self.tracker.liveness_tracker.note_work(self.now, Finding(Waiting.OPAQUE, "it is writing"))
            if held is Held.STOPPED:
                self.tracker.pause(self.now)
            tracker = self.tracker
            tracker.update(self.now, self.reader.read(), self.options, size=1, awaited=self.awaited)
            self.state = RankState(
                0, "host", 1, self.now, tracker.phase, tracker.work, tracker.pace, tracker.limit, Process(held)
            )._replace(liveness=tracker.liveness(self.now, self.options, spins=False))
            is_suspect = self.state.limit.overdue or self.now - self.state.active_at > 30
            verdict = verdict_on(self.now, [self.state]) if is_suspect else None
            if verdict:
                return verdict
        self.now = end
        return None

    def call(self, activity, seconds):
        slot = self.recorder.thread.slot
        outer = slot.enter(activity)
        verdict = self.wait(seconds)
        slot.finish(outer)
        return verdict


def steady(simulation, steps=60):
    assert not any(simulation.call(STEP, 1.0) for _ in range(steps))


@pytest.mark.parametrize("in_step", [True, False])
def test_auto_ends_a_steady_job_within_a_minute(in_step):
    simulation = Simulation(timeout="auto")
    steady(simulation)
    began = simulation.now
    verdict = simulation.call(STEP, 600) if in_step else simulation.wait(600)
    assert simulation.now - began < 50 and "learned limit is 45s" in verdict.why


@pytest.mark.parametrize("seed", range(4))
def test_auto_spares_heavy_tails_epoch_ends_and_checkpoints(seed):
    draw, simulation = random.Random(seed), Simulation(timeout="auto")
    for epoch in range(3):
        for _ in range(300):
            assert not simulation.call(STEP, 0.7 * draw.paretovariate(2.5))
        first_run = 0 if epoch else layout.FIRST_RUN
        assert not simulation.call(Activity(Doing.CALL, "tf.function evaluate", first_run), draw.uniform(60, 300))
        assert not simulation.wait(draw.uniform(60, 200), is_alive=True)  # a checkpoint
        assert not simulation.wait(draw.uniform(5, 30))  # a silent reshuffle
        assert not simulation.call(Activity(Doing.CALL, STEP.name, STEP.traits | layout.FIRST_RUN), 120)  # a retrace


def test_timings_pass_to_the_next_run(tmp_path):
    first, second = Simulation(timeout="auto"), Simulation(timeout="auto")
    steady(first)
    timings.save(tmp_path / "timings.json", first.tracker.timings)
    second.tracker.timings.adopt(timings.load(tmp_path / "timings.json"))
    steady(second, steps=2)
    assert second.call(STEP, 50)


def test_the_timings_of_format_1_still_load():
    assert timings.load(DATA / "timings-1.json").limit("tf.function train_step", 600)[0] == 62.5
    assert Timings().limit("unseen", 600) is None


LEARNED = Timings({"step": Timing(30, 1.0)})


@pytest.mark.parametrize(
    "entry", ['{"runs": 99, "longest": -1}}}', '{"runs": 9, "longest": %s}}}' % ("9" * 400), '{"ru']
)
def test_damaged_timings_of_ours_are_refused_and_replaced(tmp_path, entry):
    path = tmp_path / "timings.json"
    path.write_text('{"format": 1, "timings": {"a": ' + entry)
    with pytest.raises(FileError, match=r"timings\.json"):
        timings.load(path)
    timings.save(path, LEARNED)
    assert timings.load(path).known == LEARNED.known


@pytest.mark.parametrize("content", [b"epoch,loss\n1,0.5\n", b"", b"[]", b'{"format": 9}', b"\xff\xfe\x00", None])
def test_what_is_not_ours_is_never_replaced(tmp_path, content):
    path = tmp_path / "theirs"
    os.mkfifo(path) if content is None else path.write_bytes(content)
    with pytest.raises(ForeignFileError, match="theirs"):
        timings.save(path, LEARNED)
    assert path.is_fifo() if content is None else path.read_bytes() == content


def test_a_link_stays_a_link(tmp_path):
    (tmp_path / "link").symlink_to("kept")
    timings.save(tmp_path / "link", LEARNED)
    assert (tmp_path / "link").is_symlink() and timings.load(tmp_path / "kept").known == LEARNED.known


def test_every_8th_rank_of_1024_as_a_process_set_keeps_its_culprit():
    simulation = Simulation()
    members = simulation.recorder.note_members(pack_ranks(range(0, 1024, 8)))
    assert simulation.call(Activity(Doing.VOTE, "barrier", layout.COLLECTIVE, timeout=1, among=members), 2)
    now, waiting = simulation.now, simulation.state
    states = [
        waiting._replace(rank=rank) if rank % 8 == 0 and rank != 1016 else state(rank, now) for rank in range(1024)
    ]
    assert verdict_on(now, states).culprits == (1016,)


def test_time_spent_stopped_does_not_count():
    simulation = Simulation()
    steady(simulation, steps=3)
    simulation.recorder.thread.slot.enter(Activity(Doing.VOTE, "barrier", layout.COLLECTIVE, timeout=10))
    assert not simulation.wait(5) and not simulation.wait(1000, held=Held.STOPPED) and not simulation.wait(4)
    assert "passed its deadline" in simulation.wait(2).why


@pytest.mark.parametrize(("is_awaited", "why"), [(False, "timeout is 10m"), (True, "passed its deadline of 1h")])
def test_a_section_belongs_to_its_thread(is_awaited, why):
    simulation = Simulation()
    steady(simulation, steps=3)
    thread = threading.Thread(target=simulation.recorder.open_section, args=["upload", 3600])
    thread.start()
    thread.join(10)
    simulation.awaited = [thread.native_id] if is_awaited else []
    assert why in simulation.wait(4000).why
    assert simulation.state.work.section == ("upload" if is_awaited else "")


def test_the_clock_skips_a_suspension():
    clock = AwakeClock(longest_gap=lambda: 1.0, source=iter([100.0, 100.5, 5000.0, 5000.25]).__next__)
    assert [clock(), clock(), clock()] == [0.5, 1.0, 1.25]
