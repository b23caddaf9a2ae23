"""How the stopwatch finds steps and charges time to them, on a clock that the test moves."""

import pytest

from hvdsafe.model.state import Doing
from hvdsafe.record import layout, stopwatch
from hvdsafe.record.layout import IDLE, Activity, StepTime

REDUCES = layout.COLLECTIVE | layout.REDUCES
ALLREDUCE = Activity(Doing.COLLECTIVE, "allreduce", REDUCES)
WEIGHT = Activity(Doing.COLLECTIVE, 'allreduce "weight"', REDUCES)
BIAS = Activity(Doing.COLLECTIVE, 'allreduce "bias"', REDUCES)
COMPILED = Activity(Doing.CALL, "tf.function train", REDUCES)
BARRIER = Activity(Doing.VOTE, "gradients", layout.COLLECTIVE)
BATCH = Activity(Doing.INPUT, "next() of a DataLoader")


class Rank:
    """Tells a stopwatch what the flight record would. Times are in milliseconds."""

    def __init__(self, monkeypatch):
        self.now, self.steps, self._finished_at, self._words = 1000, [], {}, memoryview(b"")
        monkeypatch.setattr(stopwatch, "monotonic_ns", lambda: self.now * 1_000_000)
        self.watch = stopwatch.Stopwatch()
        self.watch.attach(self._keep_newest, lambda: ())
        self.watch.sample_over(4.0)

    def _keep_newest(self, raw):
        self.steps.append(StepTime(*layout.STEP_TIME.unpack(raw[-layout.STEP_TIME.size :])))

    def finish(self, activity):
        now = stopwatch.monotonic_ns()
        self.watch.note_finish(self._words, activity, IDLE, now, self._finished_at.get(activity.counter, 0))
        self._finished_at[activity.counter] = now


@pytest.mark.parametrize(
    "step",
    [[COMPILED], [BARRIER], [WEIGHT, BIAS], [BATCH, ALLREDUCE], [BATCH, ALLREDUCE, ALLREDUCE, ALLREDUCE]],
    ids=["compiled", "barrier", "named", "unnamed", "several unnamed"],
)
def test_frequent_long_validations_are_not_taken_for_the_usual_step(monkeypatch, step):
    rank = Rank(monkeypatch)
    for number in range(70):
        rank.now += 50 - len(step) + (900 if number % 7 == 0 else 0)
        for activity in step:
            rank.now += 1
            rank.finish(activity)
    lengths = [timed.total for timed in rank.steps]
    assert lengths.count(0.05) >= 55 and max(lengths) == 0.95


def test_unnamed_reductions_in_a_row_belong_to_one_step(monkeypatch):
    rank = Rank(monkeypatch)
    for _ in range(10):
        for gap in (44, 3, 3):
            rank.now += gap
            rank.finish(ALLREDUCE)
    assert [timed.total for timed in rank.steps[1:]] == [0.05] * 8


@pytest.mark.parametrize("generator_starts", [(10, 70, 130), (40, 110, 165)], ids=["in time", "prefetching"])
def test_a_generators_time_does_not_depend_on_where_the_steps_cut_it(monkeypatch, generator_starts):
    rank = Rank(monkeypatch)
    events = [(at, lambda: rank.finish(ALLREDUCE)) for at in (0, 60, 120, 180, 240)]
    events += [(at, rank.watch.generators.enter) for at in generator_starts]
    events += [(at + 45, rank.watch.generators.leave) for at in generator_starts]
    for at, happen in sorted(events, key=lambda event: event[0]):
        rank.now = 1000 + at
        happen()
    assert [timed.total for timed in rank.steps] == [0.06] * 4
    assert sorted(timed.generators for timed in rank.steps) == [0.0, 0.045, 0.045, 0.045]


def test_timing_begins_with_the_first_step_and_not_with_a_broadcast_before_it(monkeypatch):
    rank = Rank(monkeypatch)
    for activity in (Activity(Doing.COLLECTIVE, "broadcast", layout.COLLECTIVE), COMPILED, COMPILED):
        rank.now += 50
        rank.finish(activity)
    assert [timed.total for timed in rank.steps] == [0.05]
