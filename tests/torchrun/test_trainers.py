"""Libraries on top of PyTorch, each launched as its users do."""

import json
import re
import shutil
import signal
import socket

import pytest

from hvdsafe.drill.launch import local_torchrun
from tests.jobs.harness import LIMIT, ROOT, assert_ended, assert_survived, ranks, wait_for_log
from tests.stacks.versions import TORCH, version_of

PROGRAM = ROOT / "tests/victims/trainers.py"
LINE = PROGRAM.read_text().splitlines().index("        time.sleep(9999)  # the hang") + 1
TORCHRUN = " ".join(local_torchrun(2)[1:-1])
ACCELERATE = "-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port}"
DEEPSPEED = "-m deepspeed.launcher.runner --num_gpus 2 --master_port {port}"
RUN = "-m hvdsafe run"


def case(name, needs, launcher, program, position, status, *marks):
    missing = pytest.mark.skipif(not version_of(needs) or TORCH < (2, 6), reason=f"this environment lacks {needs}")
    return pytest.param(launcher, program, position, status, id=name, marks=[missing, *marks])


IN_CI = pytest.mark.portable
LIGHTNING = "epoch 2, global step 25"
CASES = [
    case("trainer", "transformers", TORCHRUN, "hugging_face", "epoch 1.56, global step 25", 1, IN_CI),
    case("accelerate", "accelerate", ACCELERATE, "accelerate", "optimizer step 25", 1),
    case("lightning-alone", "lightning", "", "lightning ddp", LIGHTNING, 75, IN_CI),
    case("lightning-spawn", "lightning", "", "lightning ddp_spawn", LIGHTNING, 75, IN_CI),
    case("lightning-torchrun", "lightning", TORCHRUN, "lightning ddp", LIGHTNING, 1, IN_CI),
    case("fsdp2", "torch", TORCHRUN, "fsdp2", "optimizer step 25", 1),
    case("deepspeed", "deepspeed", DEEPSPEED, "deepspeed", "global step 25", 75),
]
needs_trainer = pytest.mark.skipif(not version_of("transformers"), reason="this environment lacks transformers")


def launch(jobs, launcher, program, protection=RUN, **options):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        launcher = launcher.format(port=free.getsockname()[1])
    protection = protection.replace("-m", "--module") if "deepspeed" in launcher else protection
    words = [*launcher.split(), *protection.split(), PROGRAM, *program.split()]
    env = {"ACCELERATE_USE_CPU": "true", "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    return jobs.launch(*words, launcher=[], env=env, **{"timeout": 5, **options})


def finish(*arguments, **settings):
    with launch(*arguments, **settings) as job:
        return job.finish(2 * LIMIT)  # DeepSpeed compiles an extension when it first runs


def result_of(outcome):
    results = re.findall(r"result: \S+", outcome.log)
    assert len(results) == 1, outcome.log
    return results[0]


@pytest.mark.parametrize(("launcher", "program", "position", "status"), CASES)
def test_a_healthy_job_has_the_same_weights(jobs, launcher, program, position, status):
    # Its status is not checked: without hvdsafe, PyTorch often aborts a process that ends while Gloo still works.
    plain = finish(jobs, launcher, program, protection="")
    shutil.rmtree(jobs.folder / "out", ignore_errors=True)
    protected = finish(jobs, launcher, program)
    assert_survived(protected, jobs)
    assert result_of(protected) == result_of(plain), protected.log
    # On a loaded host, a library's late imports outlast the limit and rightly get a warning.
    assert all("is spared for" in message for message in re.findall("hvdsafe:.*", protected.log)), protected.log


@pytest.mark.parametrize(("launcher", "program", "position", "status"), CASES)
def test_a_hung_job_names_the_rank_the_line_and_the_step(jobs, launcher, program, position, status):
    jobs.touch("hang")
    report = assert_ended(finish(jobs, launcher, program), "stuck", [1], status=status)
    assert report["where"].startswith(f"trainers.py:{LINE} in hang_if_due ({position}"), report["where"]


@pytest.mark.skipif(TORCH < (2, 3), reason="this PyTorch's optimizers are not followed")
@pytest.mark.parametrize(
    ("program", "position"),
    [
        ("resumes AdamW", "optimizer step 25"),
        ("resumes SGD", "optimizer step 5 since the checkpoint"),
        ("resumes Adam marks", "global step 1025"),
    ],
)
def test_the_same_position_is_shown_everywhere_after_a_resume(jobs, program, position):
    jobs.touch("hang")
    with launch(jobs, TORCHRUN, program, timeout="1h", warn_after=2, notify_command="cat >> told") as job:
        wait_for_log(job, f"hang_if_due ({position}")
        assert jobs.command("status").stdout.count(position) == 2
        jobs.command("abort")
        report = assert_ended(job.finish(LIMIT), "stuck", [1], status=1)
    told = [json.loads(line) for line in (jobs.folder / "told").read_text().splitlines()]
    assert all(f"({position}" in found["where"] for found in [report, *told[-2:]]), told
    assert "global_step" not in report["where"] and ("shard=a" in report["where"]) == ("marks" in program)


def signal_in_step_25(jobs, program):
    jobs.touch("linger")
    with launch(jobs, TORCHRUN, program, timeout="1m", stop_signal="USR1") as job:
        wait_for_log(job, "lingering", 2)
        ranks(job)[1].send_signal(signal.SIGUSR1)
        (jobs.folder / "linger").unlink()
        return job.finish(LIMIT)


@needs_trainer
@pytest.mark.portable
def test_trainer_saves_at_the_stop_signal_and_resumes_to_the_same_weights(jobs):
    stopped = signal_in_step_25(jobs, "hugging_face")
    assert (stopped.reports, stopped.survivors) == ([], []) and "exitcode  : 138" in stopped.log, stopped.log
    assert "result:" not in stopped.log and "nothing in this program reads it" not in stopped.log
    resumed = finish(jobs, TORCHRUN, "hugging_face")
    assert "resuming from out/checkpoint-26" in resumed.log, resumed.log
    shutil.rmtree(jobs.folder / "out")
    assert result_of(resumed) == result_of(finish(jobs, TORCHRUN, "hugging_face", protection=""))


@needs_trainer
def test_a_trainer_with_its_own_vote_keeps_its_own_way_to_stop(jobs):
    outcome = signal_in_step_25(jobs, "hugging_face votes")
    assert_survived(outcome, jobs)
    assert result_of(outcome) and not (jobs.folder / "out/checkpoint-30").exists()
