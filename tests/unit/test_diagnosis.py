import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from hvdsafe.diagnosis.certain import chose_its_end
from hvdsafe.diagnosis.roles import Job
from hvdsafe.diagnosis.starvation import Usage, advice
from hvdsafe.model.causes import TRAITS, Cause
from hvdsafe.model.state import Held, Phase
from hvdsafe.report import build, render
from tests.unit.states import LIMITS, changed, job, places, situations, state, verdict_on

pytestmark = pytest.mark.portable


def outcome(now, states):
    verdict = verdict_on(now, states)
    return verdict and (verdict.cause.value, list(verdict.culprits))


def test_a_rank_that_moves_is_never_called_stuck():
    """While one rank moves, only a hard deadline or busy_timeout can end the job, so each example has one of those."""
    examples, blaming = [], []
    troubles = st.sampled_from([None, None, "stopped", "disk sleep", "lost"])
    others = st.lists(st.tuples(places, troubles), min_size=1, max_size=5)

    @settings(max_examples=400)
    @given(others, places, st.floats(0, 2), st.sampled_from(["progress_at", "alive_at"]))
    def check(others, place, age, sign):
        now, moving = 8000, len(others) + 1
        waiting = state(moving - 1, now, "barrier", overdue="barrier passed its deadline")
        states = [
            *job(now, *others),
            waiting,
            state(moving, now, place, reason="it is reading" * (sign == "alive_at"), **{sign: now - age}),
        ]
        verdict = verdict_on(now, states)
        examples.append(verdict)
        if verdict.cause in (Cause.STUCK, Cause.FROZEN, Cause.UNREACHABLE):
            blaming.append(verdict)
            assert moving not in verdict.culprits

    check()
    assert len(blaming) > 0.7 * len(examples)


@given(situations, places, st.floats(0, 7199), st.floats(0, 299))
def test_without_a_hard_deadline_nobody_is_called_stuck_while_a_rank_moves(others, place, now, age):
    verdict = verdict_on(now, [*job(now, *others), state(len(others), now, place, progress_at=now - age)])
    assert verdict is None or verdict.cause not in (Cause.STUCK, Cause.FROZEN, Cause.UNREACHABLE, Cause.INPUT_STALL)


def test_every_cause_has_its_row():
    assert set(TRAITS) == set(Cause)


@given(st.lists(places, min_size=1, max_size=6), st.floats(0, 7199), st.floats(0, 599))
def test_one_working_rank_keeps_the_job_alive_until_busy_timeout(others, now, age):
    assert verdict_on(now, [*job(now, *others), state(len(others), now, alive_at=now - age)]) is None


@settings(max_examples=300)
@given(situations, st.floats(0, 8000), st.randoms(use_true_random=False))
def test_renumbering_the_ranks_renumbers_the_verdict(situation, now, randomness):
    states = job(now, *situation)
    numbers = randomness.sample(range(len(states)), len(states))
    renumbered = sorted((old._replace(rank=numbers[old.rank]) for old in states), key=lambda new: new.rank)
    before, after = verdict_on(now, states), verdict_on(now, renumbered)
    assert (before is None) == (after is None)
    if before:
        assert (after.cause, after.status) == (before.cause, before.status)
        assert after.culprits == tuple(sorted(numbers[rank] for rank in before.culprits))


@settings(max_examples=500)
@given(situations)
def test_every_dead_job_gets_a_verdict_and_a_report_by_its_deadline(situation):
    troubles = {trouble for _, trouble in situation}
    assume(troubles - {"lost", "stopped", "vanished"})  # or it is suspended or over, as far as can be seen
    states = job(LIMITS.timeout, *situation)
    verdict = verdict_on(LIMITS.timeout, states)
    assert verdict is not None
    if verdict.cause is not Cause.INTERRUPTED:
        report = build.build(verdict, Job(LIMITS.timeout, states, LIMITS), {}, {})
        assert report["summary"] in render.for_log(report, None)
        assert report["why"] in " ".join(render.in_full(report).split())


@pytest.mark.parametrize(
    ("situation", "expected"),
    [
        (["allreduce", "local call", "allreduce"], ("stuck", [1])),
        (["step", "step", "step"], ("unknown", [])),
        (["allreduce", "allreduce"], ("unknown", [])),
        (["barrier", "allreduce", "barrier"], ("mismatch", [1])),
        (["barrier", "allreduce"], ("mismatch", [])),
        (["allreduce", ("allreduce", "stopped")], ("frozen", [1])),
        ([("python", "disk sleep"), "allreduce"], ("frozen", [0])),
        ([("python", "stopped"), ("allreduce", "stopped")], None),
        (["step", ("step", "lost")], ("unreachable", [1])),
        ([("python", "finished"), ("python", "retrying")], ("early_exit", [0])),
        ([("python", "finished"), ("python", "exiting")], ("exit_timeout", [1])),
        ([("python", "echoed"), ("python", "raised")], ("exception", [1])),
        ([("python", "vanished"), ("allreduce", "terminated")], ("early_exit", [0])),
        ([("python", "terminated"), "allreduce"], ("interrupted", [])),
    ],
)
def test_verdicts(situation, expected):
    assert outcome(600, job(600, *situation)) == expected


def test_the_stall_inspector_decides_inside_a_step_unless_its_word_is_old():
    states = job(600, "step", "step", "step")
    said = [changed(states[0], stall=(("2", "grad"),), stall_at=590), *states[1:]]
    assert outcome(600, said) == ("stuck", [2])
    assert outcome(600, [changed(said[0], stall_at=-1), *states[1:]]) == ("unknown", [])
    both = (("0-1", "metric"), ("2", "grad"))
    assert outcome(600, [changed(said[0], stall=both), *states[1:]]) == ("mismatch", [2])


@given(st.floats(0, 0.4))
def test_a_warning_that_is_read_just_after_the_next_step_began_blames_nobody(late):
    """Rank 1 waited while rank 0 validated, and then hung in the very next step."""
    validator, hung = (changed(found, since=0.0) for found in job(600, "step", "python"))
    assert outcome(600, [changed(validator, stall=(("0", "grad"),), stall_at=late), hung]) == ("stuck", [1])


@pytest.mark.parametrize(("raised", "culprits"), [((), []), ((1,), [1]), ((0, 1), [])])
def test_in_a_tie_the_side_that_left_its_last_collective_with_an_error_is_blamed(raised, culprits):
    states = job(600, "barrier", "allreduce")
    states = [changed(found, raised_at=0.0) if found.rank in raised else found for found in states]
    assert outcome(600, states) == ("mismatch", culprits)


@pytest.mark.parametrize(("second", "expected"), [("barrier", "mismatch"), ("allreduce", None), ("python", None)])
def test_ranks_that_disagree_in_the_first_step_get_no_time_to_start_up(second, expected):
    states = [changed(found, starting=True, allowance=1800) for found in job(600, "allreduce", second)]
    assert (outcome(600, states) or [None])[0] == expected


def test_a_silent_monitor_is_no_lost_host_if_collectives_went_on():
    def states(now):
        return [state(0, now, "allreduce", progress_at=100, synced_at=100), state(1, now, trouble="lost")]

    assert outcome(7000, states(7000)) is None
    assert outcome(7300, states(7300)) == ("unreachable", [1])


@pytest.mark.parametrize("news", [{"is_unwatched": True}, {"seen_at": 0.0, "excused_until": 3600}])
def test_a_rank_without_a_monitor_is_spared_if_it_said_so_or_was_in_a_declared_section(news):
    def states(now):
        return [state(0, now, "allreduce"), state(1, now, **{"seen_at": 0.0, **news})]

    assert outcome(3500, states(3500)) is None
    assert outcome(3500, [state(0, 3500, "python"), states(3500)[1]]) is None  # as in a barrier of mpi4py's
    assert outcome(7300, states(7300)) == ("unreachable", [1])


@pytest.mark.parametrize(
    ("steps", "status", "expected"),
    [(1, -11, "interrupted"), (50, -11, "crash"), (50, None, "crash"), (50, -9, "interrupted")],
)
def test_a_handled_signal_explains_only_what_follows_it_closely_or_a_kill(steps, status, expected):
    dead = state(1, 60, signalled_at=10, signalled_step=100, step=100 + steps, died_at=50, status=status)
    assert outcome(60, [state(0, 60, "allreduce"), dead])[0] == expected


@pytest.mark.parametrize(
    ("news", "expected"),
    [
        ({"died_at": 9, "status": 0}, True),
        ({"signalled_at": 8, "died_at": 9}, True),
        ({"signalled_at": 8, "died_at": 9, "status": -9, "phase": Phase.EXITING}, True),
        ({"signalled_at": 8, "died_at": 9, "status": -9}, False),
        ({"signalled_at": 8}, False),
        ({"died_at": 9, "status": -15}, False),
        ({}, False),
    ],
)
def test_whose_children_outlive_an_interruption(news, expected):
    assert chose_its_end(state(0, 9, **news)) == expected


def test_ranks_killed_together_are_not_blamed_but_the_first_of_a_row_is():
    def killed(second_at):
        return [state(0, 9, died_at=second_at, status=-9), state(1, 9, died_at=1.0, status=-9)]

    assert outcome(9, killed(1.02)) == ("interrupted", [])
    assert outcome(9, killed(1.5)) == ("crash", [1])


@pytest.mark.parametrize(
    "news",
    [
        {"died_at": 999, "status": 0, "phase": Phase.FINALIZING},
        {"seen_at": 990},
        {"held": Held.STOPPED, "stopped_at": 999},
    ],
)
def test_a_rank_that_worked_until_it_was_cut_off_starts_the_clock_anew(news):
    assert outcome(1000, [state(0, 1000, trouble="finished"), state(1, 1000, **news)]) is None


def test_past_busy_timeout_those_that_work_are_blamed_unless_they_do_not_need_the_idle():
    polling = state(1, 7200, alive_at=5)
    assert outcome(7200, [state(0, 7200, alive_at=7200, synced_at=1), polling, state(2, 7200)]) == ("late", [0])
    verdict = verdict_on(7200, [state(0, 7200, progress_at=7200, synced_at=7200), state(1, 7200)])
    assert (verdict.cause, verdict.culprits, verdict.final) == (Cause.STUCK, (1,), True)


@pytest.mark.parametrize(("lag", "cause"), [(1.5, "stuck"), (0.0, "late")])
def test_progress_that_was_seen_late_does_not_make_a_stuck_rank_late(lag, cause):
    waiting = state(0, 2, "barrier", overdue="barrier passed its deadline of 2s")
    assert outcome(2, [waiting, state(1, 2, progress_at=1.5, progress_lag=lag)]) == (cause, [1])


def test_waiting_for_a_section_does_not_count_against_busy_timeout():
    states = [state(0, 9000, "barrier"), state(1, 9000, excused_at=8990, alive_at=9000)]
    assert outcome(9000, states) is None


def test_a_gpu_is_starved_only_while_its_rank_works():
    assert "placed on the CPU" in advice([Usage(5, 3, 1.0, 0, 0)] * 12, 100)
    assert "waits for input" in advice([Usage(5, 3, 0.1, 0.9, 0)] * 12, 100)
    assert not advice([Usage(5, 3, 1.0, 0, 0.8)] * 12, 100)
    assert not advice([Usage(5, 90, 1.0, 0, 0)] * 12, 100)
