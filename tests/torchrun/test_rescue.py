"""What `rescue` saves under torch.distributed, and what it refuses."""

import pytest
import torch

from tests.jobs.harness import assert_ended, victim
from tests.jobs.random_faults import assert_checkpoints_are_whole_steps
from tests.stacks.versions import TORCH


def rescue_in(jobs, name, *arguments):
    outcome = jobs.run_program("-m", "hvdsafe", "run", *victim(f"torch_rescue.{name}", *arguments), on="distributed")
    return assert_ended(outcome, "stuck", [1], status=1)["rescue"], outcome.log


@pytest.mark.portable
def test_after_a_fault_at_any_point_the_checkpoint_is_a_whole_step(jobs):
    assert_checkpoints_are_whole_steps(jobs, "Ddp", on="distributed")


@pytest.mark.portable
@pytest.mark.skipif(torch.__version__ < "2.6", reason="it has no FSDP2")
def test_sharded_state_is_refused_and_gathering_it_fails_at_once(jobs):
    rescue, log = rescue_in(jobs, "has_shards")
    assert rescue["outcome"] == "failed" and "a collective of DTensor" in rescue["text"], log
    assert "whole: False" in log and not list(jobs.folder.glob("*saved*"))


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(["steps_in_the_backward_pass", "fused"], marks=pytest.mark.portable),
        ["steps_in_the_backward_pass", "hook"],
        pytest.param(["steps_twice"], marks=pytest.mark.portable),
    ],
    ids=" ".join,
)
def test_a_backward_pass_after_or_with_an_update_is_no_whole_step(jobs, program):
    rescue, log = rescue_in(jobs, *program)
    assert rescue["outcome"] == "half_step" and not (jobs.folder / "saved.pt").exists(), log


@pytest.mark.portable
def test_the_replaced_file_is_kept_and_the_position_is_the_report_s(jobs):
    rescue, log = rescue_in(jobs, "has_buffers")
    position = "optimizer step 5" if TORCH >= (2, 3) else "backward pass 5"
    assert (rescue["outcome"], rescue["step"]) == ("saved", 5) and f"saved {position} to" in log, log
    assert int(torch.load(jobs.folder / "saved.pt")["model"]["1.num_batches_tracked"]) == 5
    (kept,) = jobs.folder.glob("before-rescue-*-saved.pt.old")
    assert kept.read_text() == "the regular checkpoint"


@pytest.mark.portable
def test_a_function_with_a_barrier_fails_at_once(jobs):
    rescue, log = rescue_in(jobs, "saves_with_a_barrier")
    assert rescue["outcome"] == "failed" and "called barrier from save_model" in rescue["text"], log


@pytest.mark.portable
def test_values_that_are_not_finite_are_found_wherever_they_are(jobs):
    outcome = jobs.run("torch_rescue.checks_values", launcher=[])
    assert outcome.status == 0 and "all values are checked" in outcome.log, outcome.log
