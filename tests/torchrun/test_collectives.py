"""Who is missing, and what counts as progress, for each way in which a program issues collectives."""

import re

import pytest

from tests.jobs.harness import assert_ended, assert_finished, assert_survived


@pytest.mark.portable
def test_a_hang_inside_the_backward_pass(run):
    outcome = run("hangs_in_the_backward_pass", ranks=3)
    report = assert_ended(outcome, "stuck", [1], status=1, frame="block_for_ever")
    assert re.search(r"rank 1 has not begun collective \d+ of the default group \(gloo\)", report["why"])
    assert re.match(r"ranks 0,2 have waited \S+ in backward\(\) with DDP's all_reduce", report["others"])
    root_cause = outcome.log[outcome.log.index("Root Cause") :]
    assert "rank      : 1 " in root_cause and "Rank 1 is stuck. Full report: /" in root_cause, outcome.log


@pytest.mark.parametrize(
    ("program", "culprit"),
    [("others_wait_through_futures", 1), ("hangs_with_a_collective_under_way", 1), ("waits_along_subgroups", 2)],
)
def test_asynchronous_collectives_and_subgroups(run, program, culprit):
    report = assert_ended(run(program, ranks=3), "stuck", [culprit], status=1, frame="block_for_ever")
    assert [entry["role"] for entry in report["ranks"]].count("waiting") >= 1


@pytest.mark.portable
def test_a_rank_with_fewer_batches_goes_on_to_a_barrier(run):
    report = assert_ended(run("has_fewer_batches", ranks=3), "mismatch", [2], status=1)
    assert "ranks 0-1 are in backward() with DDP's all_reduce, but rank 2 is in barrier" in report["why"]


@pytest.mark.portable
@pytest.mark.parametrize(
    ("difference", "odd"),
    [
        ("size", "all_reduce of 500 float32"),
        ("dtype", "all_reduce of 200 float64"),
        ("kind", "broadcast of 200 float32"),
    ],
)
def test_a_call_that_differs_is_shown_with_its_line_also_where_gloo_aborts(run, difference, odd):
    report = assert_ended(run("calls_differently", difference, ranks=3), "mismatch", [1], status=1)
    why = report["why"]
    assert "fix that error" not in report["next"], report["next"]
    assert re.search(rf"ranks 0,2 \w+ \w+ all_reduce of 200 float32, but rank 1 \w+ \w+ {odd}", why), why
    assert re.match(r"rank 1 at distributed.py:\d+ .*; ranks? 0", report["where"])


@pytest.mark.portable
def test_work_while_others_wait_and_collectives_that_no_hook_sees(run, jobs):
    outcome = run("works_in_many_ways", exit_timeout=1.5)
    assert_survived(outcome, jobs, spared_by="computing in Python")
    assert "own timeout of" not in outcome.log


def test_a_slow_loader_is_spared_and_a_hung_one_is_not(run):
    outcome = run("loads_slowly_then_hangs")
    assert_ended(outcome, "input_stall", [1], status=1, frame="loads_slowly_then_hangs")
    assert "survived" in outcome.log


@pytest.mark.portable
def test_torch_compile_gives_the_same_graphs_and_results(run, jobs):
    plain = run("trains_compiled", bare=True)
    assert_finished(plain, jobs)
    protected = run("trains_compiled", timeout=30)
    assert_survived(protected, jobs)
    assert re.search("result: .*", protected.log)[0] == re.search("result: .*", plain.log)[0]
    assert "/hvdsafe/" not in protected.log


@pytest.mark.portable
def test_votes_leave_the_programs_groups_alone(run, jobs):
    outcome = run("votes", bare=True, ranks=3, timeout=30)
    assert_survived(outcome, jobs)
    assert outcome.log.count("voted") == 3


@pytest.mark.portable
def test_a_skipped_batch_is_a_proved_deadlock_and_named_as_the_reason(run):
    outcome = run("skips_a_batch", timeout=None, warn_after=2)
    report = assert_ended(outcome, "mismatch", [], status=1)
    assert "cannot match" in report["why"] and "wait in different collectives" not in outcome.log
    assert "rank 1 has made fewer steps (4 backward passes, against 5 on rank 0)" in report["why"]
    assert re.fullmatch(r"rank 0 at \S+ in train \(.* 5\); rank 1 at \S+ in skips_a_batch \(.* 4\)", report["where"])
    assert report["next"].startswith("rank 1 has probably skipped a batch")


@pytest.mark.portable
def test_groups_in_different_orders_deadlock_unless_another_thread_can_supply_one(jobs):
    settings = {"on": "distributed", "timeout": None, "warn_after": 1}
    assert_survived(jobs.run("orders.is_healthy", **settings), jobs)
    assert_survived(jobs.run("orders.times_out_and_goes_on", **settings), jobs)
    assert "cannot match" in assert_ended(jobs.run("orders.deadlocks", **settings), "mismatch", [], status=1)["why"]


@pytest.mark.portable
def test_a_stale_lock_file_is_named_by_the_function_that_polls_it(run, jobs):
    outcome = run("finds_a_stale_build_lock")
    report = assert_ended(outcome, "stuck", [0, 1], status=1)
    assert "inside wait of torch/utils/file_baton.py" in report["where"] and "lock file" in report["next"]
    in_full = next(jobs.reports.glob("*/report.txt")).read_text()
    assert "Idle native threads" in in_full and "runLoop" not in in_full


@pytest.mark.portable
def test_a_stopped_worker_is_said_to_be(run):
    report = assert_ended(run("has_a_stopped_loader"), "input_stall", [1], status=1)
    assert re.search(r"waiting for child process \d+ .*, which is stopped", report["where"])
    assert report["next"].startswith("find what stopped child process")
