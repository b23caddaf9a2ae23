"""Unmodified RETURNN with its PyTorch back end, and the example's config."""

import pytest

from hvdsafe.drill.launch import local_torchrun
from tests.jobs.harness import ROOT, assert_ended, assert_finished, assert_survived
from tests.stacks.returnn_recipe import assert_gets_through_a_hang, assert_stops_and_resumes, run_recipe
from tests.stacks.versions import RETURNN

pytestmark = pytest.mark.skipif(not RETURNN, reason="this environment has no RETURNN")
CONFIG = (ROOT / "examples/returnn-torch.config").read_text()
HANG = """
import os, threading
healthy_step, is_first_attempt = train_step, os.environ.get("HVDSAFE_ATTEMPT", "1") == "1"

def train_step(**arguments):
    context = rf.get_run_ctx()
    if os.environ["RANK"] == "1" and context.epoch == 2 and context.step % 10 == 3 and is_first_attempt:
        threading.Event().wait()
    healthy_step(**arguments)
"""
STOP = """
import os, signal
healthy_step = train_step

def train_step(**arguments):
    if os.environ["RANK"] == "1" and (rf.get_run_ctx().epoch, rf.get_run_ctx().step) == (1, 3):
        os.kill(os.getpid(), signal.SIGUSR1)
    healthy_step(**arguments)
"""


@pytest.mark.portable
def test_a_hung_rank(jobs):
    (jobs.folder / "hang.config").write_text(CONFIG + HANG)
    # The command of the manual, in which torchrun starts Python itself.
    command = [
        *local_torchrun(2)[:-1],
        "-m",
        "hvdsafe",
        "run",
        "-m",
        "returnn",
        "hang.config",
        "++hvdsafe_timeout",
        "5",
    ]
    outcome = jobs.run_program(*command[1:], launcher=[], timeout=None)
    report = assert_ended(outcome, "stuck", [1], status=1, frame="train_step")
    line = (CONFIG + HANG).splitlines().index("        threading.Event().wait()") + 1
    assert report["where"].startswith(f"hang.config:{line} in train_step (epoch 2, step ")
    assert "timeout is 5s" in report["why"]


def test_the_scores_are_those_without_hvdsafe(jobs):
    scores = []
    for name, protection in (("plain", ""), ("safe", "import hvdsafe\nhvdsafe.protect()\n")):
        config = jobs.folder / f"{name}.config"
        config.write_text(CONFIG.replace("returnn-models", name) + protection)
        outcome = jobs.run_program("-m", "returnn", config, "++hvdsafe_timeout", "5", timeout=None, on="distributed")
        assert_survived(outcome, jobs) if protection else assert_finished(outcome, jobs)
        scores.append([line for line in (jobs.folder / name / "scores").read_text().splitlines() if "_loss_" in line])
    assert scores[0] == scores[1] and len(scores[0]) == 4


def test_the_recipe_gets_through_a_hang(jobs):
    assert_gets_through_a_hang(jobs, CONFIG + HANG, "torchrun")


@pytest.mark.portable
def test_the_stop_signal_ends_the_epoch_and_saves_it(jobs):
    assert_stops_and_resumes(jobs, CONFIG + STOP, "torchrun")


def test_the_stop_signal_does_not_cut_the_last_epoch_short(jobs):
    outcome, events = run_recipe(jobs, f"{CONFIG}{STOP}num_epochs = 1\n", "torchrun")
    assert outcome.status == 0 and outcome.log.count("Trained 10 steps") == 2 and events == [], outcome.log
