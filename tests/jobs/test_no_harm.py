"""With hvdsafe, a job never ends up with less than without it, also when it fails."""

import sys

import pytest

from tests.jobs.harness import (
    LIMIT,
    TIMEOUT,
    assert_ended,
    assert_finished,
    assert_survived,
    killed_by,
    stacks_of,
    victim,
    wait_for_log,
)

RUN = ("-m", "hvdsafe", "run")


def size_of(jobs, name):
    return (jobs.folder / name).stat().st_size


def test_a_failed_rank_s_threads_exit_handlers_and_uploader_finish_after_the_report(jobs):
    with jobs.start("harmed.raises_with_work_to_do") as job:
        wait_for_log(job, "Full report")
        assert not (jobs.folder / "uploaded").exists()
        outcome = job.finish(LIMIT)
    assert_ended(outcome, "exception", [0], 1)
    assert [size_of(jobs, name) for name in ("background", "final", "uploaded")] == [2_500_000, 500_000, 0]
    assert "letting rank 0 finish first" in outcome.log


@pytest.mark.parametrize(
    ("failure", "where", "cause", "status"),
    [
        ("raise", "section", "exception", 1),
        ("raise", "compressing", "exception", 1),
        ("abort", "thread", "requested", 75),
        ("kill", "loop", "crash", killed_by(9)),
    ],
)
def test_another_rank_s_save_finishes(jobs, failure, where, cause, status):
    outcome = jobs.run_program(*RUN, *victim("harmed.fails_while_another_saves", failure, where))
    assert_ended(outcome, cause, [1], status)
    assert size_of(jobs, "saved") == 2_500_000


@pytest.mark.slow
def test_a_failed_rank_outlives_a_save_in_a_section_that_is_far_longer_than_exit_timeout(jobs):
    outcome = jobs.run("harmed.fails_while_another_saves", "raise", "section", 300, exit_timeout=2)
    assert_ended(outcome, "exception", [1], 1)
    assert size_of(jobs, "saved") == 30_000_000


@pytest.mark.parametrize(("how", "reason"), [("blocks", "has shown no work for 3s"), ("writes", "exit_timeout is 3s")])
def test_work_at_the_exit_has_a_limit_and_its_end_is_told(jobs, how, reason):
    outcome = jobs.run("harmed.raises_and_never_exits", how, exit_timeout=3)
    assert_ended(outcome, "exception", [0], 1)
    assert "ending rank 0 with work unfinished" in outcome.log and reason in outcome.log, outcome.log


def test_a_program_that_never_calls_init_may_work_for_as_long_as_it_likes(jobs):
    outcome = jobs.run_program(*RUN, *victim("harmed.never_calls_init"), busy_timeout=2, startup_timeout=30)
    assert_finished(outcome, jobs)


def test_a_handled_hangup_does_not_shorten_the_time_for_the_exit(jobs):
    outcome = jobs.run("harmed.handles_a_hangup_in_its_last_steps")
    assert_survived(outcome, jobs)
    assert "handled" in outcome.log


def test_ranks_that_are_ended_after_an_interruption_are_named(jobs):
    outcome = jobs.run("harmed.ignores_the_order_to_end")
    assert (outcome.reports, outcome.survivors) == ([], []) and outcome.status, outcome.log
    assert "hvdsafe: ending rank" in outcome.log and "the job was told to end" in outcome.log, outcome.log


def test_init_in_a_deleted_folder(jobs):
    outcome = jobs.run("harmed.starts_in_a_deleted_folder")
    assert (outcome.status, outcome.survivors) == (0, []) and "warning" not in outcome.log, outcome.log


def test_under_run_a_rank_s_pid_still_names_its_process_group(jobs):
    outcome = jobs.run_program(*RUN, *victim("harmed.signals_its_group"))
    assert_survived(outcome, jobs)
    assert outcome.log.count("signals: 2") == 2, outcome.log


def test_the_progress_of_any_thread_counts(jobs):
    assert_survived(jobs.run("harmed.steps_on_one_of_very_many_threads", busy_timeout=3), jobs)


def test_our_own_thread_is_shown_when_it_holds_the_gil(jobs):
    report = assert_ended(jobs.run("harmed.is_frozen_by_our_thread"), "stuck", [1])
    assert report["where"].startswith("in hvdsafe's own thread") and "hvdsafe caused this" in report["next"]
    assert "hold_the_gil" in stacks_of(report, 1)


def test_tensorflow_s_sleep_at_the_end_of_an_iterator_is_no_hang(jobs):
    assert_survived(jobs.run("harmed.pauses_as_an_iterator_is_freed", on="tensorflow"), jobs)


def test_tensorflow_s_sleep_at_exit_may_be_longer_than_the_iterator_s_age_as_the_program_ends(jobs):
    outcome = jobs.run("harmed.pauses_as_python_frees_a_young_iterator", on="tensorflow", exit_timeout=TIMEOUT)
    assert_survived(outcome, jobs)


def test_no_signal_s_byte_lands_in_a_file_after_the_program_has_closed_all_descriptors(jobs):
    limited = ["sh", "-c", 'ulimit -n 256; exec "$@"', "sh"]
    with jobs.launch(*RUN, *victim("harmed.closes_all_descriptors"), launcher=limited, debug=None) as job:
        wait_for_log(job, "goes on unprotected")
        jobs.touch("go on")
        outcome = job.finish(LIMIT)
    assert outcome.status == 0 and "was given up: True" in outcome.log and "bytes: 0" in outcome.log, outcome.log


def test_iterate_loses_no_batch_of_a_stream_that_outlives_the_loop(jobs):
    outcome = jobs.run("harmed.takes_from_a_lasting_stream", timeout=20)
    assert_survived(outcome, jobs)
    assert outcome.log.count("no batch was lost") == 2


@pytest.mark.parametrize(("how", "cause", "status"), [("raise", "exception", 1), ("abort", "requested", 75)])
def test_no_secret_of_a_url_reaches_a_report_an_event_or_the_debug_log(jobs, how, cause, status):
    outcome = jobs.run("harmed.shows_secrets", how, notify_command="cat >> sent.jsonl", timeout=20)
    assert_ended(outcome, cause, [0], status)
    files = [jobs.debug_log, jobs.folder / "sent.jsonl", *jobs.reports.glob("*/[!.]*.*")]
    for text in [*(path.read_text() for path in files), outcome.log.partition("hvdsafe: ending the job")[2]]:
        assert "SECRET" not in text and "[31m" not in text
    assert "data.invalid" in outcome.reports[0]["why"]


def retry(*command):
    return [sys.executable, "-m", "hvdsafe", "retry", "-n", "2", "--pause", "0", "--", *command]


def test_retry_keeps_nohup(jobs):
    program = "import os, signal; os.killpg(0, signal.SIGHUP); print('still here')"
    with jobs.launch("-c", program, launcher=["nohup", *retry()]) as job:
        outcome = job.finish(LIMIT)
    assert outcome.status == 0 and "still here" in outcome.log, outcome.log


def test_retry_leaves_the_report_of_another_job_alone(jobs):
    program = "import os, sys, time\nprint('began', flush=True)\nwhile not os.path.exists('fail'): time.sleep(0.02)"
    with jobs.launch("-c", program + "\nsys.exit(3)", launcher=retry()) as job:
        wait_for_log(job, "began")
        assert_ended(jobs.run("unattended.hangs"), "stuck", [1])
        jobs.touch("fail")
        outcome = job.finish(LIMIT)
    assert outcome.status == 3 and "the job failed without a report" in outcome.log, outcome.log
    assert outcome.log.count("began") == 1
