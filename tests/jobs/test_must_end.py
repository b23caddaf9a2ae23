"""Each way in which a job dies, under a real launcher."""

import ctypes
import os
import signal
import subprocess

import psutil
import pytest

from tests.jobs.harness import (
    LIMIT,
    assert_ended,
    in_own_mounts,
    killed_by,
    ranks,
    stacks_of,
    victim,
    wait_for_log,
    wait_until,
    with_horovod,
    without_ptrace,
)

portable, slow = pytest.mark.portable, pytest.mark.slow


@pytest.mark.parametrize("hanging", [[0], pytest.param([1, 2], marks=slow), pytest.param([0, 1, 2], marks=slow)])
def test_blocked_in_a_graph_op(jobs, hanging):
    outcome = jobs.run("tensorflow_2.blocks_in_a_graph_op", *hanging, ranks=2 if hanging == [0] else 3)
    report = assert_ended(outcome, "stuck", hanging, frame="block_for_ever")
    assert "PyFuncOp::Compute" in stacks_of(report, hanging[0])


@slow
def test_a_system_monitor_on_a_waiting_rank_hides_no_hang(jobs):
    assert_ended(jobs.run("tensorflow_2.blocks_beside_a_system_monitor"), "stuck", [1], frame="block_for_ever")


@slow
def test_without_ptrace_horovod_names_the_rank_in_a_compiled_step(jobs, no_ptrace):
    launcher = without_ptrace(no_ptrace, ranks=3)
    outcome = jobs.run("tensorflow_2.blocks_in_a_queue", launcher=launcher, timeout=6, warn_after=0.5)
    report = assert_ended(outcome, "stuck", [1], frame="blocks_in_a_queue")
    assert "ptrace is forbidden" in outcome.log and "Suspect: rank 1 on " in outcome.log
    assert not any(group["native"] for group in report["stacks"])


@portable
@with_horovod
def test_blocked_on_a_lock_with_descendants(jobs, on):
    outcome = jobs.run("hangs.blocks_with_descendants", ranks=3, on=on, warn_after=0.5)
    report = assert_ended(outcome, "stuck", [1], frame="block_for_ever")
    groups = [group["ranks"] for group in report["stacks"]]
    # The barrier polls, so the ranks in it can be caught on different lines.
    assert groups == [[1], [0, 2]] or (on == "mpi" and groups == [[1], [0], [2]])
    assert (
        "ranks 0,2 have waited" in report["others"] and ("barrier" if on == "mpi" else "allreduce") in report["others"]
    )
    assert "Suspect: rank 1" in outcome.log
    assert r"file=part\n7" in outcome.log


@portable
def test_all_ranks_hold_the_gil_without_ptrace(jobs, no_ptrace):
    outcome = jobs.run("hangs.fails", "hold_the_gil", 0, launcher=without_ptrace(no_ptrace, ranks=1), exit_code=99)
    assert_ended(outcome, "stuck", [0], status=99, frame="hold_the_gil")


def test_one_rank_holds_the_gil(jobs):
    assert_ended(jobs.drill("gil", "--rank=0"), "stuck", [0], frame="hold_the_gil")


@pytest.mark.parametrize("has_ptrace", [True, False])
@slow
def test_the_main_thread_is_shown_beside_500_others_with_the_gil_held(jobs, no_ptrace, has_ptrace):
    outcome = jobs.run("hangs.holds_the_gil_beside_500_threads", launcher=[] if has_ptrace else [no_ptrace])
    assert "hold_the_gil" in assert_ended(outcome, "stuck", [0], frame="hold_the_gil")["where"]


@pytest.mark.parametrize(("fault", "cause"), [("block_for_ever", "stuck"), ("leave_early", "early_exit")])
def test_ranks_in_a_collective_of_mpi4py_are_not_blamed(jobs, fault, cause):
    assert_ended(jobs.run("hangs.others_wait_in_mpi4py", fault, exit_timeout=1.5), cause, [0])


@slow
def test_without_ptrace_a_collective_of_mpi4py_is_still_no_computation(jobs, no_ptrace):
    outcome = jobs.run("hangs.others_wait_in_mpi4py", "block_for_ever", launcher=without_ptrace(no_ptrace, 2))
    assert_ended(outcome, "stuck", [0, 1], frame="block_for_ever")


@slow
def test_the_ranks_disagree_in_the_very_first_step(jobs):
    assert_ended(jobs.run("tensorflow_2.disagrees_in_the_first_step", ranks=3, timeout=5), "mismatch", [1])


@slow
def test_one_of_two_ranks_recovers_from_an_error_alone(jobs):
    outcome = jobs.run("tensorflow_2.recovers_from_an_error_alone", on="tensorflow", timeout=5)
    report = assert_ended(outcome, "mismatch", [1])
    assert "the last error on rank 1 was UnknownError: ZeroDivisionError: division by zero" in report["why"]
    assert report["where"].startswith("rank 1 at tensorflow_2.py:") and "rank 1 is in broadcast" in report["why"]


def test_input_never_yields_inside_keras(jobs):
    assert_ended(jobs.run("tensorflow_2.keras_gets_no_input"), "input_stall", [1], frame="block_for_ever")


def test_a_loader_thread_died(jobs):
    report = assert_ended(jobs.run("hangs.loader_thread_dies"), "stuck", [0])
    assert "thread loader died of ValueError: the drill's exception" in report["why"]


def test_a_loader_process_died(jobs):
    report = assert_ended(jobs.run("hangs.loader_process_dies"), "input_stall", [1])
    assert "ValueError: the drill's exception" in report["why"]


@pytest.mark.parametrize("rank", [pytest.param(0, marks=portable), 1])
def test_stopped(jobs, rank):
    assert_ended(jobs.drill("frozen", f"--rank={rank}"), "frozen", [rank], frame="stop_process")


@slow
def test_disk_sleep(jobs):
    report = assert_ended(jobs.run("hangs.sleeps_on_a_disk"), "frozen", [1], frame="sleep_uninterruptibly")
    assert "disk sleep" in report["why"]


@slow
def test_a_collective_on_one_rank_only(jobs):
    outcome = jobs.run("tensorflow_2.gathers_on_one_rank_only", ranks=3, on="tensorflow")
    why = assert_ended(outcome, "mismatch", [0], frame="gathers_on_one_rank_only")["why"]
    assert "allgather" in why and "allreduce" in why


@portable
def test_different_barriers_need_no_deadline(jobs):
    why = assert_ended(jobs.run("hangs.enters_another_barrier", ranks=3, timeout="1h"), "mismatch", [1])["why"]
    assert 'barrier "save"' in why and 'barrier "epoch"' in why


def test_endless_steps_pass_busy_timeout(jobs):
    assert_ended(jobs.drill("late", "--rank=0", busy_timeout=3), "late", [0], frame="step_for_ever")


@pytest.mark.parametrize(
    ("fault", "cause"), [("block_for_ever", "stuck"), ("step_for_ever", "late"), ("loop_for_ever", "late")]
)
def test_a_missed_deadline(jobs, fault, cause):
    outcome = jobs.run("hangs.misses_a_deadline", fault, timeout="1h")
    assert "passed its deadline of 2s" in assert_ended(outcome, cause, [1], frame=fault)["why"]


def test_an_outer_section_still_counts(jobs):
    report = assert_ended(jobs.run("hangs.overstays_an_outer_section"), "late", [0])
    assert 'section "upload" passed' in report["why"]


def test_a_section_counts_among_hundreds(jobs):
    outcome = jobs.run("hangs.overstays_the_200th_section", launcher=[])
    assert outcome.status == 75 and 'section "part 199" passed' in outcome.reports[0]["why"], outcome.log


def test_a_deadline_holds_without_a_monitor(jobs):
    outcome = jobs.run("hangs.misses_a_deadline", "block_for_ever", enabled="no")
    assert (outcome.status, outcome.reports, outcome.survivors) == (75, [], [])
    assert "agree passed its deadline" in outcome.log


def test_a_forked_child_cannot_change_what_its_parent_is_in(jobs):
    assert_ended(jobs.run("hangs.loader_forks_a_child_that_unwinds"), "input_stall", [1])


@portable
def test_an_exception_beside_a_thread_and_peers_that_retry(jobs):
    outcome = jobs.run("hangs.raises_while_peers_retry", on="tensorflow", timeout="1h")
    report = assert_ended(outcome, "exception", [1], status=1, frame="raise_an_error")
    assert report["why"] == "ValueError: the drill's exception"


def test_an_exception_under_another_excepthook_runs_the_exit_handlers(jobs):
    outcome = jobs.run("hangs.raises_under_another_excepthook", timeout="1h")
    assert_ended(outcome, "exception", [0], status=1, frame="raise_an_error")
    assert "cleaned up 0" in outcome.log


@slow
def test_a_lost_connection_of_the_program_s_is_no_echo_of_horovod_s(jobs):
    outcome = jobs.run("hangs.loses_a_connection_to_its_data", on="tensorflow", timeout="1h")
    assert "ConnectionResetError" in assert_ended(outcome, "exception", [1], status=1)["why"]


@pytest.mark.parametrize(
    ("fault", "rank", "number", "frame", "on"),
    [
        pytest.param("read_a_null_pointer", 1, signal.SIGSEGV, "read_a_null_pointer", "mpi", marks=portable),
        pytest.param("read_a_null_pointer", 0, signal.SIGSEGV, "read_a_null_pointer", "tensorflow", marks=slow),
        ("abort", 0, signal.SIGABRT, "dies", "mpi"),
        pytest.param("get_killed", 0, signal.SIGKILL, None, "mpi", marks=portable),
    ],
)
def test_a_fatal_signal(jobs, fault, rank, number, frame, on):
    outcome = jobs.run("hangs.dies", fault, rank, on=on, timeout="1h")
    assert number.name in assert_ended(outcome, "crash", [rank], status=killed_by(number), frame=frame)["why"]


def test_no_rank_is_blamed_when_all_are_killed_before_init(jobs):
    with jobs.start("hangs.is_still_loading", timeout="1h") as job:
        wait_for_log(job, "ready", 2)
        wait_until(
            lambda: all(f"monitor {rank}: saw" in jobs.debug_log.read_text() for rank in (0, 1)), lambda: "looks"
        )
        for process in ranks(job):
            process.kill()
        outcome = job.finish(LIMIT)
    assert outcome.status in killed_by(signal.SIGKILL) and (outcome.reports, outcome.survivors) == ([], []), outcome.log


def test_a_handled_signal_hides_no_later_crash(jobs):
    outcome = jobs.run("hangs.crashes_long_after_a_handled_sighup", timeout="1h")
    assert outcome.log.count("reloading") == 2
    assert_ended(outcome, "crash", [1], status=killed_by(signal.SIGSEGV), frame="read_a_null_pointer")


@pytest.mark.parametrize(("fault", "number"), [("get_killed", 9), ("read_a_null_pointer", 11)])
def test_a_child_s_crash_dump_is_not_the_rank_s_stack(jobs, fault, number):
    outcome = jobs.run("hangs.dies_after_its_child_crashed", fault, timeout="1h")
    stacks = stacks_of(assert_ended(outcome, "crash", [1], status=killed_by(number)), 1)
    assert "crash_in_the_child" in outcome.log and "crash_in_the_child" not in stacks
    assert (fault in stacks) == (number == 11)


@pytest.mark.parametrize(
    ("status", "on"),
    [pytest.param(0, "tensorflow", marks=portable), pytest.param(0, "mpi", marks=portable), (3, "mpi")],
)
def test_one_rank_leaves(jobs, status, on):
    outcome = jobs.run("hangs.leaves", status, on=on, timeout="1h")
    assert "hvdsafe.iterate" in assert_ended(outcome, "early_exit", [0], status=status or 75)["next"]


@portable
def test_one_rank_never_reaches_init(jobs):
    outcome = jobs.drill("init_timeout", "--rank=0", ranks=3, startup_timeout=3)
    assert_ended(outcome, "init_timeout", [0])


@slow
def test_init_never_returns(jobs):
    report = assert_ended(jobs.run("hangs.init_never_returns", startup_timeout=2), "init_timeout", [])
    assert report["suspects"] == [0, 1]


@slow
def test_under_run_the_rank_before_init_has_a_stack(jobs):
    outcome = jobs.run_program("-m", "hvdsafe", "run", *victim("tensorflow_2.blocks_before_init"), startup_timeout=4)
    assert_ended(outcome, "init_timeout", [1], frame="block_for_ever")


@pytest.mark.parametrize("registers", ["before init", pytest.param("after init", marks=portable)])
def test_one_rank_never_finishes_exiting(jobs, registers):
    outcome = jobs.run("hangs.never_exits", registers, timeout="1h", exit_timeout=1.5)
    assert_ended(outcome, "exit_timeout", [1], frame="block_for_ever")


def test_abort_runs_callbacks_that_cannot_hold_it_up(jobs):
    outcome = jobs.run("hangs.aborts_with_callbacks", timeout="1h", callback_timeout=1)
    assert assert_ended(outcome, "requested", [1])["why"] == "the loss is NaN"
    for text in ("told 0 requested True", "told 1 requested True", "did not finish within", "raised ValueError"):
        assert text in outcome.log


@portable
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_blames_nobody_and_ends_everything(jobs, number):
    with jobs.start("hangs.trains_until_interrupted", timeout="1h") as job:
        wait_for_log(job, "ready", 2)
        job.process.send_signal(number)
        outcome = job.finish(LIMIT, grace=10)
    assert outcome.status is not None
    assert (outcome.reports, outcome.survivors) == ([], []), outcome.log


def test_a_job_whose_report_folder_cannot_be_written_still_ends(jobs):
    jobs.touch("a-file")
    env = {"TMPDIR": str(jobs.folder)}
    outcome = jobs.run("hangs.fails", "block_for_ever", 0, launcher=[], dir="a-file/reports", env=env)
    assert (outcome.status, outcome.survivors) == (75, [])
    (fallback,) = jobs.folder.glob("hvdsafe-*/report.txt")
    assert "block_for_ever" in fallback.read_text() and str(fallback) in outcome.log


def test_a_read_of_proc_that_blocks_does_not_hold_up_the_end(jobs):
    outcome = jobs.run("hangs.hangs_beside_an_unreadable_process", launcher=in_own_mounts())
    assert outcome.status == 75 and len(outcome.reports) == 1, outcome.log


def test_a_rank_that_takes_seconds_to_go_is_no_reason_for_a_reboot(jobs):
    """A killed thread stays until its tracer has waited for it, as it does while a driver releases its memory."""
    ptrace_seize, all_kinds = 0x4206, 0x40000000
    with jobs.start("hangs.blocks_when_told", ranks=1, native_stacks=False) as job:
        wait_for_log(job, "ready")
        (rank,) = ranks(job)
        thread = rank.threads()[-1].id
        if ctypes.CDLL(None).ptrace(ptrace_seize, thread, None, None) != 0:
            pytest.skip("needs the right to trace")
        jobs.touch("go")
        wait_until(lambda: rank.status() == psutil.STATUS_ZOMBIE, lambda: job.log)
        with pytest.raises(subprocess.TimeoutExpired):
            job.process.wait(4)
        os.waitpid(thread, all_kinds)
        outcome = job.finish(LIMIT)
    assert_ended(outcome, "stuck", [0])
    assert "reboot" not in outcome.log


def test_huge_numbers_break_nothing(jobs):
    (jobs.folder / "timings.json").write_text(
        '{"format": 1, "timings": {"Python": {"runs": 99, "longest": %s}}}' % ("9" * 400)
    )
    limits = {"timeout": "auto:1.5", "busy_timeout": 1e99, "startup_timeout": 1e99, "timings": "timings.json"}
    outcome = jobs.run("hangs.hangs_after_a_huge_note", **limits)
    assert "seed=<int>, epoch=7" in assert_ended(outcome, "stuck", [0, 1])["where"]
    assert "has gone" not in outcome.log


def test_a_timeout_of_1e99_leaves_the_link_working(jobs):
    assert_ended(jobs.run("hangs.misses_a_deadline", "block_for_ever", timeout=1e99), "stuck", [1])


@slow
def test_shutdown_and_init_leak_nothing(jobs):
    outcome = jobs.run("hangs.hangs_after_many_inits", ranks=1)
    assert_ended(outcome, "stuck", [0])
    assert "grew by 0 0 0" in outcome.log


def test_run_goes_on_protecting_a_program_that_execs_itself(jobs):
    program = ("-m", "hvdsafe", "run", *victim("healthy.restarts_itself", "python"))
    outcome = jobs.run_program(*program, ranks=1, startup_timeout=2)
    assert_ended(outcome, "init_timeout", [0], frame="block_for_ever")
    assert "unprotected" not in outcome.log


def test_an_exec_of_something_else_is_said_to_be_unprotected(jobs):
    outcome = jobs.run_program("-m", "hvdsafe", "run", *victim("healthy.restarts_itself", "other"), launcher=[])
    assert (outcome.status, outcome.survivors, outcome.log.count("It is unprotected")) == (0, [], 1), outcome.log
