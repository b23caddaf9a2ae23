"""The leader as a state machine, on a simulated clock, link and output."""

import math
from concurrent.futures import Future

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hvdsafe.diagnosis import end_order
from hvdsafe.diagnosis.roles import Job
from hvdsafe.jobdir.requests import Kind, Request
from hvdsafe.jobdir.snapshots import Snapshots
from hvdsafe.link.interface import Link
from hvdsafe.link.roster import Round
from hvdsafe.model.evidence import NO_EVIDENCE, Evidence, PythonFrame, PythonThread
from hvdsafe.model.messages import About, Collect, Configure, Depth, End, Examine, Poll, Release, Save, WrapUp
from hvdsafe.model.stages import Stage
from hvdsafe.model.state import NEVER, Failure, Phase, RankState
from hvdsafe.monitor.assignment import Assignment
from hvdsafe.monitor.lead import abort
from hvdsafe.monitor.lead.leader import Leader
from hvdsafe.options import Options, resolve
from hvdsafe.util.text import unpack_ranks
from tests.unit.states import LIMITS, at_work, changed, job, places, state

STACKS = Evidence(python=(PythonThread("MainThread", True, 1, (PythonFrame("train.py", 7, "load"),)),))


class Simulation(Link):
    """Is the clock, the link and the output. `situation` gives the states at a time; the job last moved at 0."""

    def __init__(self, situation, rank=0, is_linked=True, **options):
        self.situation, self.now = situation, 0.0
        self.rank, self.size = rank, len(situation(0.0))
        self.is_leading, self.silent, self.hung_files = True, set(), False
        self.evidence, self.snapshots, self.is_claimed = STACKS, Snapshots(), False
        self.asked, self.said, self.reports, self.requests, self.replies, self.stages = [], [], [], [], [], []
        self.events, self.receiver_hangs = [], False
        self.report_of_other, self.awaited = None, set()
        settings = Configure(Options(**resolve(options, environ={})), About(), None)
        assignment = Assignment(rank, self.size, "job", settings, is_linked)
        self.leader = Leader(self, self, lambda: assignment, lambda: self.now)

    def run(self, until):
        while self.now < until and self.leader.stage is not Stage.ENDED:
            due = self.leader.advance()
            if self.leader.stage is not Stage.ENDED:
                self.now = min(due, until)
        return self

    def orders(self, kind):
        return [message for _, message in self.asked if isinstance(message, kind)]

    def leads(self, now):
        return self.is_leading

    def own_state(self):
        return self.states(self.now)[self.rank]

    def states(self, now):
        return self.situation(now)

    def alarms(self):
        return 0

    def ask(self, question, ranks):
        self.asked.append((self.now, question))
        self.stages.append(self.leader.stage)
        self.awaited.update(ranks)
        answers = Round(ranks)
        if type(question) not in self.silent:
            for rank in ranks:
                answers.add([rank], self.evidence if isinstance(question, Collect) else NO_EVIDENCE)
        return answers

    def _done(self, result=None):
        future = Future()
        if not self.hung_files:
            future.set_result(result)
        return future

    def say(self, message):
        self.said.append((self.now, message))
        return self._done()

    warn = say

    def claim(self):
        return self._done(not self.is_claimed)

    def save(self, report):
        self.stages.append(self.leader.stage)
        self.reports.append(report)
        return self._done("report.txt")

    def print(self, report, path, rescue_seconds):
        return self._done()

    def print_rescue(self, report, path):
        return self.say(report["rescue"]["text"])

    def rewrite(self, report, path):
        self.reports[-1] = report
        return self._done()

    def emit(self, event):
        self.events.append(event)
        return Future() if self.receiver_hangs else self._done()

    def pending_requests(self):
        return self.requests

    def reply(self, request, answer):
        self.replies.append(answer)
        return self._done()

    def report_has_rescue(self):
        return self._done(False)

    def time_of_report(self):
        return self._done(self.now if self.report_of_other and self.now > 5 else 0.0)

    def wrap_up_for_report(self):
        return self._done(self.report_of_other)

    def read_snapshots(self, now):
        return self._done(self.snapshots)


def rank_1_hangs(now):
    return job(now, "allreduce", "python")


def test_a_hang_goes_through_every_stage_and_ends_at_the_deadline():
    simulation = Simulation(rank_1_hangs, warn_after="off").run(599.99)
    assert simulation.asked == []
    simulation.run(600.1)
    assert [type(message) for _, message in simulation.asked] == [
        Poll,
        Collect,
        Collect,
        Poll,
        Collect,
        WrapUp,
        Poll,
        End,
    ]
    assert [stage.name for stage in dict.fromkeys(simulation.stages)] == [
        "CONFIRMING", "COLLECTING", "RECHECKING", "REPORTING", "WRAPPING_UP", "ENDED",
    ]  # fmt: skip
    (report,) = simulation.reports
    assert (report["cause"], report["culprits"], report["where"]) == ("stuck", [1], "train.py:7 in load (step 0)")
    assert simulation.orders(End) == [End(75, is_abort=True, root_causes="1")]


@settings(max_examples=10)
@given(st.lists(places, min_size=1, max_size=4), st.floats(1, 598))
def test_a_job_that_moves_within_each_timeout_is_never_touched(where, period):
    def situation(now):
        return [changed(found, progress_at=now - now % period) for found in job(now, *where)]

    simulation = Simulation(situation).run(1300)
    assert {type(message) for _, message in simulation.asked} <= {Poll, Collect} and simulation.reports == []
    assert {order.depth for order in simulation.orders(Collect)} <= {Depth.GLANCE, Depth.CLOSER_LOOK}


@pytest.mark.parametrize("after", [Poll, Collect])
def test_a_job_that_moves_at_the_last_moment_is_left_alone(after):
    def situation(now):
        has_moved = simulation is not None and simulation.orders(after)
        return [changed(found, progress_at=now + 0.001 if has_moved else 0.0) for found in rank_1_hangs(now)]

    simulation = None
    simulation = Simulation(situation, warn_after="off")
    simulation.run(700)
    assert simulation.orders(after) and not simulation.orders(End) and not simulation.reports


def test_a_monitor_that_never_answers_delays_a_verdict_and_cannot_veto_it():
    simulation = Simulation(rank_1_hangs)
    simulation.silent = {Poll}
    assert not simulation.run(605).orders(End)
    assert simulation.run(640).orders(End)


@given(st.sets(st.sampled_from([Collect, WrapUp])), st.booleans())
def test_neither_silent_monitors_nor_hung_files_hold_up_the_end(silent, hung_files):
    simulation = Simulation(rank_1_hangs, warn_after="off")
    simulation.now, simulation.silent, simulation.hung_files = 599.0, silent, hung_files
    assert simulation.run(640).orders(End)


@pytest.mark.parametrize(
    ("owner", "name"), [(abort, "refine"), (abort.headline, "summary"), (abort.build, "build"), (abort, "WrapUp")]
)
def test_an_error_after_the_verdict_costs_its_step_and_not_the_end(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    simulation = Simulation(rank_1_hangs, warn_after="off").run(601)
    assert simulation.orders(End) == [End(75, is_abort=True, root_causes="1")]
    ((_, said),) = simulation.said
    assert "ZeroDivisionError" in said and "the verdict was stuck" in said
    assert bool(simulation.reports) == (name in ("refine", "WrapUp"))


def test_under_warn_a_hang_is_reported_once_and_nothing_is_ended_or_disturbed():
    simulation = Simulation(rank_1_hangs, action="warn")
    simulation.evidence = Evidence(python=(PythonThread("worker", False, 1, STACKS.main_frames),))
    simulation.run(2000)
    assert len(simulation.reports) == 1 and not simulation.orders(End) and simulation.orders(Release)
    assert Depth.MAIN_THREAD not in [request.depth for request in simulation.orders(Collect)]


def test_warnings_come_ever_more_rarely():
    times = [at for at, _ in Simulation(rank_1_hangs).run(599).said]
    assert times == pytest.approx([60, 180, 540], rel=0.03)


def test_a_job_that_is_spared_is_told_so_once_in_each_stall():
    def situation(now):
        progress = {"progress_at": now - now % 2000, "since": now - now % 2000}
        work = at_work(now, 'its thread "uploader" is sending (9 MB/s)')
        return [state(0, now, "allreduce", **progress), state(1, now, **progress, **work)]

    simulation = Simulation(situation)
    simulation.run(3000).requests = [Request(Kind.STATUS, "a")]
    assert [round(at, -1) for at, _ in simulation.run(3010).said] == [600, 2600]
    for text in (simulation.said[0][1], simulation.replies[0]["spared"]):
        assert 'rank 1: its thread "uploader" is sending (9 MB/s)' in text and "at the latest" in text


@pytest.mark.parametrize("computes", [True, False])
def test_native_code_is_examined_at_the_deadline_and_never_before(computes):
    def situation(now):
        ordered = [at for at, order in (simulation.asked if simulation else []) if isinstance(order, Examine)]
        done = ordered[0] + 2 if ordered and now >= ordered[0] + 2 else NEVER
        found = at_work(done) if computes else {}
        return [state(0, now, "allreduce"), state(1, now, spins=True, examined_at=done, **found)]

    simulation = None
    simulation = Simulation(situation, warn_after="off")
    assert simulation.run(599.9).asked == []
    assert {order.ranks for order in simulation.run(601).orders(Examine)} == {"1"} and not simulation.orders(End)
    assert bool(simulation.run(1190).orders(End)) != computes


def test_a_request_is_answered_once():
    simulation = Simulation(rank_1_hangs)
    simulation.requests = [Request(Kind.DUMP, "a")]
    (answer,) = simulation.run(10).replies
    assert answer["awaited"] == (1,) and answer["stacks"][0]["ranks"] == [1]


@settings(max_examples=10)
@given(st.lists(places, min_size=1, max_size=12))
@example(["step", "step"])
@example(["allreduce", "allreduce", "allreduce"])
def test_a_dump_has_the_native_stacks_that_a_report_would_have(where):
    def traced(simulation):
        (request,) = [order for order in simulation.orders(Collect) if order.depth is Depth.SUSPECTS]
        return set(unpack_ranks(request.ranks, len(where)))

    dumped = Simulation(lambda now: job(now, *where))
    dumped.requests = [Request(Kind.DUMP, "a")]
    reported = Simulation(lambda now: job(now, *where))
    assert traced(dumped.run(10)) == traced(reported.run(601))


def test_a_standby_does_nothing_until_it_leads():
    simulation = Simulation(rank_1_hangs, rank=1)
    simulation.is_leading = False
    assert simulation.run(700).asked == []
    simulation.is_leading = True
    assert simulation.run(704).orders(End)


@pytest.mark.parametrize("is_attended", [False, True])
def test_a_monitor_whose_rank_has_failed_acts_itself_if_no_leader_asks(is_attended):
    simulation = Simulation(lambda now: job(now, "allreduce", ("python", "raised")), rank=1)
    simulation.is_leading = False
    if is_attended:
        simulation.leader.note_that_a_leader_knows()
    assert simulation.run(4).asked == []
    assert simulation.run(10).orders(End) == ([] if is_attended else [End(1, is_abort=True, root_causes="1")])


@pytest.mark.parametrize(("connects_at", "culprits"), [(2.0, [1]), (math.inf, [])])
def test_a_verdict_right_after_init_waits_a_while_for_monitors_that_are_still_connecting(connects_at, culprits):
    def situation(now):
        votes = [
            state(rank, now, "barrier", name=name, failure=Failure.MISMATCH, failed_at=0.0)
            for rank, name in enumerate(["epoch", "save", "epoch"])
        ]
        return votes if now >= connects_at else [*votes[:2], RankState(2)]

    (report,) = Simulation(situation).run(1.9).run(2.1).run(15).reports
    assert (report["cause"], report["culprits"]) == ("mismatch", culprits)


@pytest.mark.parametrize("peer", [RankState(1), state(1, 0.0, is_unwatched=True)], ids=["unheard", "unwatched"])
def test_a_rank_that_is_killed_with_no_peer_within_reach_is_reported(peer):
    simulation = Simulation(lambda now: [state(0, now, died_at=0.0, status=-9), peer])
    simulation.alarms = lambda: int(simulation.now > 0)  # the leader hears of the death at once
    simulation.run(0.01).run(10)
    assert simulation.reports[0]["culprits"] == [0] and not simulation.orders(Release)


def test_a_monitor_that_has_left_is_not_asked():
    crashed = state(1, 0.0, "allreduce", "crashed", has_monitor_left=True)
    simulation = Simulation(lambda now: [state(0, now, "allreduce"), crashed]).run(10)
    assert simulation.reports[0]["culprits"] == [1] and simulation.awaited == {0}


def test_before_the_monitors_have_met_a_kill_may_be_that_of_the_whole_job():
    simulation = Simulation(lambda now: [state(0, now, died_at=0.0, status=-9), RankState(1)], is_linked=False)
    simulation.alarms = lambda: int(simulation.now > 0)
    assert simulation.run(0.01).run(0.05).orders(Release) and simulation.reports == []


@pytest.mark.parametrize("saves_until", [0, 650])
def test_a_monitor_that_finds_the_report_taken_waits_only_while_a_rank_saves(saves_until):
    def situation(now):
        return [changed(found, rescue_seconds=300, is_saving=now < saves_until) for found in rank_1_hangs(now)]

    simulation = Simulation(situation, warn_after="off")
    simulation.is_claimed = True
    assert simulation.run(660).orders(End) and 0 < simulation.now - max(saves_until - 1, 600) < 5


def test_the_smaller_side_of_a_partition_leaves_the_report_to_the_larger():
    simulation = Simulation(lambda now: job(now, "allreduce", ("step", "lost"), ("step", "lost")), warn_after="off")
    simulation.is_claimed = True
    assert simulation.run(605).orders(End) and simulation.reports == [] and simulation.now >= 602


@pytest.mark.parametrize("is_linked", [True, False])
def test_a_monitor_that_leaves_the_report_to_another_ends_its_rank_by_that_report(is_linked):
    def situation(now):
        return job(now, "allreduce", ("step", "lost"), ("step", "lost"))

    simulation = Simulation(situation, is_linked=is_linked, warn_after="off")
    simulation.is_claimed = True
    simulation.report_of_other = WrapUp("unreachable", (0,), "Rank 0 cannot be reached.", "report.txt", 10.0)
    assert simulation.run(605).orders(WrapUp) == [simulation.report_of_other] and simulation.reports == []
    are_lost_by_then = simulation.now > simulation.leader.job().limits.silence
    assert simulation.orders(End) == [End(75, is_abort=True, root_causes="0", misses_ranks=are_lost_by_then)]


@pytest.mark.parametrize(("fate", "root_causes"), [("crashed", "1"), ("vanished", "")])
def test_torchrun_is_to_see_the_culprit_end_first_unless_it_has_reported_success(fate, root_causes):
    simulation = Simulation(lambda now: job(now, "allreduce", ("python", fate))).run(10)
    assert simulation.reports[0]["culprits"] == [1]
    assert [end.root_causes for end in simulation.orders(End)] == [root_causes]


@pytest.mark.parametrize(("fields", "root_causes"), [({}, []), ({"failure": Failure.EXCEPTION}, [1])])
def test_a_culprit_that_is_about_to_exit_is_a_root_cause_only_if_it_has_failed(fields, root_causes):
    states = [state(0, 1.0, "allreduce"), state(1, 1.0, "python", "finished", **fields)]
    assert end_order.root_causes(Job(1.0, states, LIMITS), [1]) == root_causes


def test_an_interrupted_job_is_ended_without_a_report():
    simulation = Simulation(lambda now: job(now, ("python", "terminated"), "allreduce")).run(5)
    assert simulation.orders(End) == [End(143, is_abort=False)] and simulation.reports == []


def test_a_leader_that_is_told_of_the_end_stands_down():
    simulation = Simulation(rank_1_hangs, warn_after="off").run(10)
    simulation.leader.stand_down()
    simulation.now = 700
    assert simulation.leader.advance() == math.inf and simulation.asked == []


@pytest.mark.parametrize(
    ("phase", "sees_rank_1", "ends"),
    [(Phase.INIT, False, True), (Phase.INIT, True, False), (Phase.RUNNING, False, False)],
)
def test_before_the_monitors_have_met_the_folder_speaks_for_the_others(phase, sees_rank_1, ends):
    def situation(now):
        if sees_rank_1 and simulation is not None:
            simulation.snapshots = Snapshots(states={1: state(1, now, phase=Phase.LOADING, alive_at=now)})
        return [state(0, now, "allreduce", phase=phase, synced_at=NEVER), RankState(1)]

    simulation = None
    simulation = Simulation(situation, is_linked=False, warn_after="off")
    assert bool(simulation.run(700).orders(End)) == ends


def test_a_stall_is_announced_once_and_so_is_its_end():
    def situation(now):
        return [changed(found, progress_at=0 if now < 500 else now) for found in rank_1_hangs(now)]

    simulation = Simulation(situation).run(900)
    assert len(simulation.said) == 2
    told = [(event["event"], event["ranks"], event["hosts"]) for event in simulation.events]
    assert told == [("stall", [1], ["host"]), ("recovered", [1], ["host"])]


def test_a_stopped_rank_does_not_end_a_stall():
    def situation(now):
        return [state(0, now, "allreduce"), state(1, now, "python", "stopped", progress_at=now - 1)]

    assert [event["event"] for event in Simulation(situation).run(500).events] == ["stall"]


def test_signs_of_life_do_not_end_a_stall():
    def situation(now):
        return [changed(found, **at_work(now - now % 100)) for found in rank_1_hangs(now)]

    assert [event["event"] for event in Simulation(situation).run(1500).events] == ["stall"]


@pytest.mark.parametrize(("action", "events"), [("abort", ["stall", "abort"]), ("warn", ["stall"])])
def test_only_a_job_that_is_ended_gets_an_abort_event(action, events):
    assert [event["event"] for event in Simulation(rank_1_hangs, action=action).run(700).events] == events


def test_a_receiver_that_hangs_delays_the_end_by_its_limit_and_the_wait_for_earlier_events():
    simulation = Simulation(rank_1_hangs, notify_timeout=5)
    simulation.receiver_hangs = True
    assert 608 <= simulation.run(700).now <= 609.2 and simulation.orders(End)


def test_ranks_that_never_answer_a_rescue_delay_the_end_by_three_tries():
    def situation(now):
        return [changed(found, rescue_seconds=100, is_warm=True) for found in job(now, "python", *["allreduce"] * 5)]

    simulation = Simulation(situation)
    simulation.silent.add(Save)
    assert 900 < simulation.run(2000).now < 940 and simulation.orders(End)
    assert [order.rank for order in simulation.orders(Save)] == [1, 2, 3]
    assert simulation.reports[0]["rescue"]["outcome"] == "failed"


def test_a_stall_that_had_no_suspect_is_announced_again_once_it_has_one():
    def situation(now):
        inspector = {"stall": (("1", "loss"),), "stall_at": 100.0} if now > 100 else {}
        return [state(0, now, "step", **inspector), state(1, now, "step")]

    first, second = Simulation(situation).run(590).events
    assert "No suspect yet" in first["text"] and second["ranks"] == [1] and "train.py:7" in second["where"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (lambda now: [{}, {}], "stuck"),
        (lambda now: [{}, at_work(now)], "late"),
        (lambda now: [{}, {"progress_at": now}], "late"),
        (lambda now: [{"progress_at": now}, {"progress_at": now}], "manual"),
    ],
)
def test_an_order_to_abort_ends_the_job_with_the_diagnosis_so_far(fields, cause):
    simulation = Simulation(lambda now: [changed(one, **more) for one, more in zip(rank_1_hangs(now), fields(now))])
    simulation.run(20).requests = [Request(Kind.ABORT, "a")]
    (report,) = simulation.run(25).reports
    assert (report["cause"], report["exit_code"]) == (cause, 75) and simulation.orders(End)


@pytest.mark.parametrize(
    ("fields", "left"),
    [
        (lambda now: {}, 500),
        (lambda now: {"progress_at": now}, 7100),
        (lambda now: {"excused_at": now, "excused_until": 20_100.0}, 20_000),
    ],
)
def test_status_has_the_time_left(fields, left):
    simulation = Simulation(lambda now: [state(0, now, "allreduce"), state(1, now, **fields(now))])
    simulation.run(100).requests = [Request(Kind.STATUS, "a")]
    assert simulation.run(104).replies[0]["stall"]["seconds_left"] == pytest.approx(left, abs=4)
