"""The ways to start a job and to start hvdsafe in it."""

import re
import socket

import pytest

from hvdsafe.drill.launch import beside_python, local_launcher, local_torchrun
from tests.jobs.harness import assert_ended, assert_finished, assert_survived
from tests.stacks.versions import HOROVOD

needs_horovod = pytest.mark.skipif(not HOROVOD, reason="this environment has no Horovod, and no mpirun")
# As srun starts a step of two tasks.
SRUN = 'export SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2; SLURM_PROCID=0 "$@" & SLURM_PROCID=1 "$@"; s=$?; wait; exit $s'


def test_init_after_the_process_group(run):
    outcome = run("inits_after_the_process_group", bare=True, timeout=None, env={"HVDSAFE_TIMEOUT": "3"})
    assert "(backward pass 4" in assert_ended(outcome, "stuck", [1], status=1, frame="block_for_ever")["where"]
    assert outcome.log.count("imported: []") == 2


def test_init_before_the_process_group_says_what_to_do(run):
    outcome = run("inits_too_early", bare=True, ranks=1)
    assert (outcome.status, outcome.survivors) == (1, []) and "or hvdsafe.protect() before it" in outcome.log


@pytest.mark.portable
@pytest.mark.parametrize("launcher", ["srun's variables", pytest.param("mpirun", marks=needs_horovod)])
def test_without_torchrun(run, launcher):
    command = local_launcher(2) if launcher == "mpirun" else ["sh", "-c", SRUN, "srun"]
    outcome = run("reads_the_launchers_variables", launcher=command)
    assert_ended(outcome, "stuck", [1], frame="block_for_ever")
    assert outcome.log.count("imported: []") == 2


def test_a_second_process_group_is_protected_too(run):
    outcome = run("starts_twice", "works", bare=True)
    assert_ended(outcome, "stuck", [1], status=1, frame="block_for_ever")
    assert "survived" in outcome.log


def test_a_hang_between_two_process_groups(run):
    assert_ended(run("starts_twice", "hangs", bare=True), "init_timeout", [1], status=1, frame="block_for_ever")


def test_groups_that_are_not_those_of_training(run, jobs):
    outcome = run("has_unusual_groups", bare=True)
    assert_finished(outcome, jobs)
    assert "assigned to a job of 1" not in jobs.debug_log.read_text()


def test_a_program_without_a_process_group_may_compute_for_ever(run, jobs):
    assert_survived(run("needs_no_process_group", startup_timeout=2, busy_timeout=2, ranks=1), jobs)


@pytest.mark.parametrize("hangs", [2, 3])
def test_each_restart_has_its_own_report(run, hangs):
    # Without this, Gloo in PyTorch 2.13 may dial the addresses of the attempt before, with or without hvdsafe.
    env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    outcome = run("fails_on_early_attempts", hangs, launcher=[*local_torchrun(2), "--max_restarts=2"], env=env)
    assert (outcome.status, outcome.survivors) == (int(hangs == 3), []), outcome.log
    assert [report["culprits"] for report in outcome.reports] == [[1], [0], [1]][:hangs], outcome.log
    assert re.findall(r"torchrun's restart (\d)", outcome.log) == ["1", "2"][: hangs - 1]
    assert hangs == 2 or outcome.reports[2]["job"] in outcome.log[outcome.log.index("Root Cause") :]


@pytest.mark.portable
def test_the_root_cause_is_the_culprit_even_if_it_is_the_last_to_end(run):
    outcome = run("hangs_and_is_slow_to_end", launcher=[*local_torchrun(3), "--monitor_interval=0.002"])
    assert_ended(outcome, "stuck", [1], status=1)
    root_cause = outcome.log[outcome.log.index("Root Cause") :]
    assert "rank      : 1 " in root_cause and "Rank 1 is stuck. Full report: /" in root_cause, outcome.log


@pytest.mark.portable
def test_after_a_hang_before_init_all_ranks_point_to_the_one_report(run):
    # The monitor that reports waits for the receiver, so the other two find its report before it ends its own rank.
    outcome = run("hangs_before_init", ranks=3, startup_timeout=8, notify_command="sleep 3")
    summary = assert_ended(outcome, "init_timeout", [1], status=1)["summary"]
    root_cause = outcome.log[outcome.log.index("Root Cause") :]
    assert "rank      : 1 " in root_cause and f"{summary} Full report: /" in root_cause, outcome.log
    assert "rank 1 called back" in outcome.log, outcome.log
    assert outcome.log.count(f"called back: {summary} /") == outcome.log.count("called back"), outcome.log


@pytest.mark.portable
def test_a_rank_can_signal_torchrun_as_its_parent(run):
    outcome = run("stops_torchrun", timeout="1m")
    assert (outcome.reports, outcome.survivors, outcome.log.count("interrupted")) == ([], [], 2), outcome.log


def test_workers_of_torch_multiprocessing_protect_themselves(run):
    outcome = run("spawns_its_workers", "spawn", "block_for_ever", "init", bare=True, launcher=[])
    assert_ended(outcome, "stuck", [1], status=1)


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
@pytest.mark.parametrize(
    ("failure", "cause", "status"),
    [("block_for_ever", "stuck", 75), ("raise_an_error", "exception", 1), ("get_killed", "crash", 1)],
)
def test_hvdsafe_run_protects_the_workers_of_torch_multiprocessing(run, method, failure, cause, status):
    outcome = run("spawns_its_workers", method, failure, launcher=[])
    assert_ended(outcome, cause, [1], status=status)
    # As without hvdsafe, PyTorch quotes whichever worker exits first, which may be one that has lost its peer.
    assert ("ProcessRaisedException" in outcome.log) == (cause == "exception"), outcome.log


@pytest.mark.parametrize(
    "program",
    [("spawns_its_workers", "fork"), *(("starts_the_other_rank_itself", way) for way in ("healthy", "in_a_copy"))],
)
def test_a_healthy_program_that_is_its_own_launcher_survives(run, jobs, program):
    outcome = run(*program, launcher=[], startup_timeout=3, timeout=60, exit_timeout=60)
    assert_survived(outcome, jobs)
    # On a loaded host, imports and DDP's set-up outlast the limit and rightly get a warning. A launcher gets none.
    for message in re.findall("hvdsafe:.*", outcome.log):
        assert "is spared for" in message and f" in {program[0]}" not in message, outcome.log


@pytest.mark.portable
def test_a_build_on_one_rank_before_init_is_work(run, jobs):
    outcome = run("builds_before_init", timeout="1m", warn_after=4)
    assert_survived(outcome, jobs)
    assert "hvdsafe:" not in outcome.log, outcome.log


def test_a_rank_s_child_that_is_another_rank_is_no_sign_of_its_life(run):
    outcome = run("starts_the_other_rank_itself", "hangs", launcher=[])
    assert_ended(outcome, "stuck", [0], frame="block_for_ever")


@pytest.mark.parametrize("way", ["unseen", "unseen_after_a_helper"])
def test_a_program_that_starts_its_ranks_in_an_unknown_way_is_left_alone(run, jobs, way):
    outcome = run("starts_the_other_rank_itself", way, launcher=[])
    assert_finished(outcome, jobs)
    assert outcome.log.count("is not protected") == 1


def test_torchrun_under_hvdsafe_run_is_refused(jobs):
    result = jobs.command("run", beside_python("torchrun"), "train.py")
    assert result.returncode == 2 and "torchrun ... -m hvdsafe run train.py" in result.stderr


@pytest.mark.portable
@needs_horovod
def test_horovod_takes_over_from_a_process_group(run):
    report = assert_ended(run("uses_horovod_too", launcher=local_launcher(2), timeout=8), "stuck", [1])
    assert 'allreduce "second"' in report["others"]


@pytest.mark.portable
def test_votes_do_not_keep_the_store_of_a_destroyed_group(run, jobs):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    outcome = run("votes_and_starts_again", port, bare=True, launcher=["sh", "-c", SRUN, "srun"], timeout=20)
    assert_finished(outcome, jobs)
    assert outcome.log.count("fresh store: True") == 4, outcome.log


@pytest.mark.portable
def test_no_secret_passes_through_the_store(run, jobs):
    outcome = run("meets_through_a_file", notify_command="true HOOKSECRET", timeout=20)
    assert (outcome.status, outcome.survivors) == (0, []), outcome.log


@pytest.mark.portable
def test_a_program_that_ends_while_gloo_still_works_is_not_aborted(run, jobs):
    assert_finished(run("ends_while_gloo_runs_python", timeout=20), jobs)
