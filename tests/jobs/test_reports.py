"""What the report of a real job says, beyond the rank and the cause."""

import datetime
import json
import re

import pytest

from tests.jobs.harness import assert_ended


def headline(outcome):
    return re.search(r"hvdsafe: ending the job.*?\n\n", outcome.log, re.DOTALL)[0]


@pytest.mark.parametrize("start_method", ["fork", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_a_hung_worker_leads_the_report_with_its_line_and_its_file(jobs, start_method):
    began = datetime.datetime.now().astimezone().replace(microsecond=0)
    outcome = jobs.run("reported.waits_for_a_worker", start_method, env={"HVDSAFE_ATTEMPT": "2"})
    report = assert_ended(outcome, "stuck", [1])
    hung, *idle = report["ranks"][1]["children"]
    file = f"the file {jobs.folder}/dead-mount"
    assert re.match(rf"reported.py:\d+ in load, in child process {hung['pid']}, waiting for {file} ", report["where"])
    assert idle and "of rank 1: idle" in outcome.log and "waits_for_a_worker" not in json.dumps(hung)
    assert "mount" in report["next"] and "section" not in report["next"]

    last_progress = datetime.datetime.strptime(report["last_progress"], "%Y-%m-%dT%H:%M:%S%z")
    assert began <= last_progress < datetime.datetime.strptime(report["time"], "%Y-%m-%dT%H:%M:%S%z")
    assert f"{report['job']}, attempt 2, last progress at {last_progress:%Y-%m-%d %H:%M:%S}" in headline(outcome)
    assert max(map(len, headline(outcome).splitlines())) <= 120

    in_full = next(jobs.reports.glob("*/report.txt")).read_text()
    assert "frames of the interpreter" in in_full and "_PyEval_EvalFrame" not in in_full
    assert "Idle Python threads" in in_full and "Idle native threads" in in_full


def test_a_pipe_leads_to_the_child_at_its_other_end(jobs):
    report = assert_ended(jobs.run("reported.reads_from_a_command"), "stuck", [1])
    assert re.search(r"in reads_from_a_command, waiting for a pipe to child process \d+ \(sleep\)", report["where"])


def test_a_rank_in_mpi_finalize_only_waits(jobs):
    outcome = jobs.run("reported.blocks_as_python_is_torn_down", timeout="1h", exit_timeout=1.5)
    assert "rank 0 only waits in MPI_Finalize" in assert_ended(outcome, "exit_timeout", [1])["why"]


@pytest.mark.slow
def test_a_caught_error_is_quoted_and_breaks_the_tie(jobs):
    # oneDNN's allocator would wait 10 s before it gives up.
    outcome = jobs.run("reported.recovers_alone_from_an_error", env={"TF_ENABLE_ONEDNN_OPTS": "0"}, timeout=3)
    report = assert_ended(outcome, "mismatch", [1])
    assert "the last error on rank 1 was ResourceExhaustedError: OOM when allocating" in report["why"]
    assert re.search(r"; rank 0 at reported.py:\d+ in \w+ \(global step 5\)", report["where"])


@pytest.mark.slow
def test_the_step_is_the_optimizer_s(jobs):
    report = assert_ended(jobs.run("reported.loop_with_an_optimizer", timeout=3), "stuck", [1])
    assert report["where"].endswith("(optimizer step 1005)")


def test_an_early_stop_of_keras_keeps_its_epoch_and_gets_advice_for_fit(jobs):
    report = assert_ended(jobs.run("reported.stops_early_on_rank_0", timeout=30), "early_exit", [0])
    assert "after epoch 3, the last of model.fit" in report["why"]
    assert "EarlyStopping" in report["next"] and "iterate" not in report["next"]


def test_a_compiled_step_has_its_tensor_s_name_and_the_report_a_line_of_its_own(jobs):
    outcome = jobs.run("reported.hangs_in_a_compiled_step", timeout=6, warn_after=3)
    report = assert_ended(outcome, "stuck", [1])
    assert re.search(r"rank 1 has not submitted \S*loss_of_the_batch", report["why"]), report["why"]
    assert "\nhvdsafe: ending the job" in outcome.log and "\nhvdsafe: warning: no progress" in outcome.log


def test_a_wait_for_the_worker_of_any_loader_is_an_input_stall(jobs):
    assert_ended(jobs.run("reported.waits_for_its_own_loader"), "input_stall", [1])
