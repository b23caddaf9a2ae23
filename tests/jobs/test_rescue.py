import json
import signal
from importlib.util import find_spec

import pytest

from hvdsafe.drill.launch import Launch
from tests.jobs.harness import LIMIT, ROOT, assert_ended, killed_by, ranks, victim, wait_for_log
from tests.jobs.random_faults import assert_checkpoints_are_whole_steps

RUN = ("-m", "hvdsafe", "run")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def files(jobs, prefix):
    return sorted(path.name for path in jobs.folder.glob(f"{prefix}*"))


@pytest.mark.parametrize(
    ("how", "cause", "status"), [("hang", "stuck", 75), ("raise", "exception", 1), ("kill", "crash", killed_by(9))]
)
def test_one_healthy_rank_saves_and_callbacks_get_their_time(jobs, how, cause, status):
    outcome = jobs.run_program(*RUN, *victim("unattended.is_rescued", how), ranks=3)
    rescue = assert_ended(outcome, cause, [0], status)["rescue"]
    assert (rescue["outcome"], rescue["rank"], rescue["step"]) == ("saved", 1, 3), outcome.log
    assert files(jobs, "saved") == ["saved-by-1"]
    assert {"called-back-1", "called-back-2"} <= set(files(jobs, "called-back"))
    told = "rank 1 saved step 3 to saved-by-1"
    assert told in outcome.log and told in jobs.command("report").stdout


def test_another_rank_saves_if_one_fails_or_hangs(jobs):
    outcome = jobs.run("unattended.is_rescued", "hang", "raises", "hangs", ranks=4)
    rescue = assert_ended(outcome, "stuck", [0])["rescue"]
    assert [(tried["rank"], tried["outcome"]) for tried in rescue["attempts"]] == [
        (1, "failed"), (2, "failed"), (3, "saved"),
    ]  # fmt: skip
    assert "the disk is full" in rescue["text"] and "did not finish within 3s" in rescue["text"]
    assert files(jobs, "saved") == ["saved-by-3"]


def test_a_rank_that_has_not_trained_saves_nothing(jobs):
    outcome = jobs.run("unattended.fails_before_the_first_step")
    assert assert_ended(outcome, "exception", [0], 1)["rescue"]["outcome"] == "nobody"
    assert files(jobs, "saved") == []


@pytest.mark.parametrize("style", ["Mpi", "Keras", slow("Tape"), slow("Function")])
def test_after_a_fault_at_any_point_the_checkpoint_is_a_whole_step(jobs, style):
    assert_checkpoints_are_whole_steps(jobs, style)


@pytest.mark.portable
@pytest.mark.skipif(not find_spec("torch"), reason="this environment has no PyTorch")
def test_after_a_fault_at_any_point_of_horovod_s_torch_optimizer_the_checkpoint_is_a_whole_step(jobs):
    assert_checkpoints_are_whole_steps(jobs, "HorovodTorch")


@pytest.mark.parametrize(("takes_argument", "result"), [("no", "skipped"), slow("yes", "half_step")])
def test_the_first_allreduce_after_a_step_shows_nothing(jobs, takes_argument, result):
    outcome = jobs.run("unattended.updates_as_gradients_come", takes_argument)
    assert assert_ended(outcome, "stuck", [1])["rescue"]["outcome"] == result, outcome.log
    assert files(jobs, "saved") == (["saved-whole-False"] if result == "half_step" else [])


def test_a_wait_in_mpi4py_shows_nothing(jobs):
    outcome = jobs.run("unattended.updates_layers_in_mpi4py")
    assert assert_ended(outcome, "stuck", [1])["rescue"]["outcome"] == "skipped", outcome.log
    assert files(jobs, "saved") == []


def test_a_compiled_step_that_updates_before_it_averages_is_not_whole(jobs):
    outcome = jobs.run("unattended.averages_after_a_local_step")
    assert "changes variables before" in assert_ended(outcome, "stuck", [1])["rescue"]["text"], outcome.log
    assert files(jobs, "saved") == []


@pytest.mark.parametrize(("how", "result"), [("inf", "failed"), slow("broadcast", "half_step")])
def test_weights_that_are_ruined_or_not_yet_the_roots_do_not_become_the_latest_checkpoint(jobs, how, result):
    outcome = jobs.run("unattended.spoils_the_checkpoint", how, timeout=20)
    assert assert_ended(outcome, "requested", [0])["rescue"]["outcome"] == result, outcome.log
    assert (jobs.folder / "saved/checkpoint").read_text().startswith('model_checkpoint_path: "good-1"')


def test_a_function_that_writes_nothing_has_not_saved(jobs):
    outcome = jobs.run("unattended.is_rescued", "hang", "idles", "returns the folder of its log", ranks=4)
    rescue = assert_ended(outcome, "stuck", [0])["rescue"]
    assert [tried["outcome"] for tried in rescue["attempts"]] == ["unconfirmed", "unconfirmed", "saved"], outcome.log


@pytest.mark.slow
def test_a_function_that_needs_other_ranks_fails_at_once(jobs):
    outcome = jobs.run("unattended.saves_with_a_collective", ranks=3)
    first, second = (tried["detail"] for tried in assert_ended(outcome, "stuck", [0])["rescue"]["attempts"])
    assert 'called barrier "saved" from save in unattended.py' in first and "called Barrier from save" in second


def resuming(jobs, style, fault):
    return jobs.run_program(*RUN, ROOT / "benchmarks/resuming_job.py", style, json.dumps([fault] if fault else []))


@pytest.mark.slow
def test_keras_resumes_from_its_ready_saver_and_ends_with_an_unbroken_runs_weights(jobs):
    outcome = resuming(jobs, "keras", ["hang", 1, 7, "input"])
    assert assert_ended(outcome, "input_stall", [1])["rescue"]["outcome"] == "saved", outcome.log
    assert "saved epoch 1, step 7 to" in outcome.log
    assert resuming(jobs, "keras", None).status == 0
    assert (jobs.folder / "steps").read_text().split() == [str(step) for step in range(1, 31)]
    next(jobs.folder.glob("saved*")).rename(jobs.folder / "put-away")
    assert resuming(jobs, "keras", None).status == 0
    resumed, unbroken = (jobs.folder / "weights").read_text().splitlines()
    assert resumed == unbroken


@pytest.mark.slow
def test_a_ready_saver_puts_half_a_step_aside(jobs):
    outcome = resuming(jobs, "loop", ["hang", 1, 7, "backward"])
    assert assert_ended(outcome, "stuck", [1])["rescue"]["outcome"] == "half_step"
    assert {path.name[:9] for path in (jobs.folder / "saved").iterdir()} == {"half-step"}


def test_under_run_each_signal_reaches_a_rank_once_and_its_status_reaches_the_launcher(jobs):
    with jobs.launch(*RUN, *victim("unattended.counts_signals"), timeout=30) as job:
        wait_for_log(job, "ready", 2)
        first, second = ranks(job)
        first.parent().send_signal(signal.SIGUSR1)  # as a user may, who takes the stand-in for the rank
        jobs.wait_for_file("signalled-0")
        job.process.send_signal(signal.SIGUSR1)
        jobs.wait_for_file("signalled-1")
        assert "hvdsafe.supervisor.supervisor" in second.parent().cmdline()
        jobs.touch("stop")
        outcome = job.finish(LIMIT)
    assert "rank 0 got 2" in outcome.log and "rank 1 got 1" in outcome.log, outcome.log
    assert (outcome.status, outcome.survivors, outcome.reports) == (3, [], []), outcome.log


def test_killing_the_stand_in_leaves_no_rank_behind(jobs):
    with jobs.launch(*RUN, *victim("unattended.counts_signals"), timeout=30) as job:
        wait_for_log(job, "ready", 2)
        ranks(job)[1].parent().kill()
        outcome = job.finish(LIMIT)
    assert outcome.status not in (0, None) and outcome.survivors == [], outcome.log


@pytest.mark.slow
def test_the_example_shows_it_all(jobs):
    command = [str(ROOT / "examples/unattended.sh"), "--slow-rank=1", "--hang-at=200", "--steps=220"]
    with Launch(command, jobs.reports, {}, jobs.folder) as job:
        outcome = job.finish(2 * LIMIT)
    assert (outcome.status, outcome.survivors) == (0, []), outcome.log
    assert "Trained from step 200 to 220: y = 3.00" in outcome.log, outcome.log
    events = [json.loads(line) for line in (jobs.folder / "events.log").read_text().splitlines()]
    told = [(event["event"], event["ranks"]) for event in events]
    assert ("slow", [1]) in told and told.count(("abort", [0])) == told.count(("restart", [0])) == 1, outcome.log
    assert "hvdsafe_rank_step{" in (jobs.folder / "hvdsafe.prom").read_text()
    assert sum("hvdsafe" in line for line in (ROOT / "examples/unattended.py").read_text().splitlines()) == 2
