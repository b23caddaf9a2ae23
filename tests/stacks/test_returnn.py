"""Unmodified RETURNN, with the example's config."""

import json
import re

import pytest

from tests.jobs.harness import ROOT, assert_ended, assert_finished, assert_survived, stacks_of, without_ptrace
from tests.simulator import build
from tests.stacks.returnn_recipe import assert_gets_through_a_hang, assert_stops_and_resumes
from tests.stacks.versions import RETURNN

pytestmark = pytest.mark.skipif(not RETURNN, reason="this stack has no RETURNN")
CONFIG = (ROOT / "examples/returnn.config").read_text()

HANGING_KERNEL = """
import ctypes, os
import tensorflow as tf

cuda = ctypes.CDLL("libcuda.so.1")
cuda.cuInit(0)
cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 1)
ops = tf.load_op_library({op!r})

def convolution_that_hangs(self, source, **_):
    hang = tf.logical_and(os.environ["OMPI_COMM_WORLD_RANK"] == "2", self.network.global_train_step >= 25)
    with tf.control_dependencies([ops.hanging_kernel(hang)]):
        return tf.identity(source(0))

network["kernel"] = {{"class": "eval", "from": "conv", "eval": convolution_that_hangs}}
network["output"]["from"] = "kernel"
"""


FAILING_OP = """
import os
import tensorflow as tf

def op_that_fails(self, source, **_):
    is_fine = tf.logical_or(os.environ["OMPI_COMM_WORLD_RANK"] != "1", self.network.global_train_step < 25)
    with tf.control_dependencies([tf.Assert(is_fine, ["a bad batch"])]):
        return tf.identity(source(0))

network["check"] = {"class": "eval", "from": "conv", "eval": op_that_fails}
network["output"]["from"] = "check"
"""
HANGING_LOADER = """
import os, threading
from returnn.datasets.generating import Task12AXDataset

healthy, is_first_attempt = Task12AXDataset.generate_seq, os.environ.get("HVDSAFE_ATTEMPT", "1") == "1"

def generate_seq(self, seq_idx):
    if os.environ["OMPI_COMM_WORLD_RANK"] == "1" and (self.epoch, seq_idx) == (2, 100) and is_first_attempt:
        threading.Event().wait()
    return healthy(self, seq_idx)

Task12AXDataset.generate_seq = generate_seq
"""
IN_EACH_STEP = """
import os, signal, time
import tensorflow as tf

def in_each_step(step):
    if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
        {on_rank_1}
    time.sleep(0.02)
    return step

def calling_python(self, source, **_):
    with tf.control_dependencies([tf.compat.v1.py_func(in_each_step, [self.network.global_train_step], tf.int64)]):
        return tf.identity(source(0))

network["python"] = {{"class": "eval", "from": "conv", "eval": calling_python}}
network["output"]["from"] = "python"
horovod_param_sync_time_diff = {seconds}
"""


def run_with(jobs, addition):
    (jobs.folder / "my.config").write_text(CONFIG + addition)
    return jobs.run_program("-m", "hvdsafe", "run", "-m", "returnn", "my.config", timeout=5)


def test_an_error_that_returnn_catches_is_an_exception(jobs):
    report = assert_ended(run_with(jobs, FAILING_OP), "exception", [1], status=1)
    assert "a bad batch" in report["why"] and "epoch 2" in report["where"] and report["name"] == "my.config"


def test_a_wait_for_returnn_s_loader_is_an_input_stall(jobs):
    assert_ended(run_with(jobs, HANGING_LOADER), "input_stall", [1])


def test_the_recipe_gets_through_a_hang(jobs):
    assert_gets_through_a_hang(jobs, CONFIG + HANGING_LOADER, "mpirun")


def test_the_stop_signal_ends_the_epoch_and_saves_it(jobs):
    signals = IN_EACH_STEP.format(on_rank_1="step == 3 and os.kill(os.getpid(), signal.SIGUSR1)", seconds=0.01)
    assert_stops_and_resumes(jobs, CONFIG + signals, "mpirun")


@pytest.mark.slow
@pytest.mark.parametrize(("delay", "named"), [(0.06, [[1]]), (0, [])])
def test_a_rank_that_takes_fewer_steps_between_two_averages_is_slow(jobs, delay, named):
    addition = IN_EACH_STEP.format(on_rank_1=f"time.sleep({delay})", seconds=3.0)
    (jobs.folder / "my.config").write_text(f'{CONFIG}{addition}train["num_seqs"], num_epochs = 8000, 1\n')
    settings = {"timeout": "1m", "warn_after": 6, "notify_command": "cat >> told"}
    outcome = jobs.run_program("-m", "hvdsafe", "run", "-m", "returnn", "my.config", **settings)
    told = [json.loads(line) for line in (jobs.folder / "told").read_text().splitlines()]
    assert (outcome.status, outcome.survivors) == (0, []), outcome.log
    assert [event["ranks"] for event in told if event["event"] == "slow"] == named, outcome.log
    assert ("as many steps as the others" in outcome.log) == bool(named)


@pytest.fixture(scope="module")
def program(new_driver):
    config = new_driver / "hang.config"
    config.write_text(CONFIG + HANGING_KERNEL.format(op=str(build.hang_op(new_driver))))
    return ("-m", "hvdsafe", "run", "-m", "returnn", config, "++hvdsafe_timeout", "5")


def test_a_rank_hung_in_a_kernel(jobs, new_driver, program):
    env = {"LD_LIBRARY_PATH": str(new_driver), "SIMULATED_XID": "109"}
    outcome = jobs.run_program(*program, ranks=3, timeout=None, env=env)
    report = assert_ended(outcome, "gpu_hang", [2], frame="cuEventSynchronize")
    spinning = [t for t in report["stacks"][0]["native"][0]["threads"] if "cuEventSynchronize" in json.dumps(t)]
    assert [thread["main"] for thread in spinning] == [False] and "thread hvdsafe" not in outcome.log
    assert "engine.py" in report["where"] and report["where"].count("cuEventSynchronize") == 1
    assert re.search(r"\(epoch \d+, step \d+; steps take", report["where"])
    assert "GPU 0 (0000:02:00.0)" in report["who"] and "Xid 109" in report["next"]
    assert "ranks 0-1 have waited" in report["others"] and "allreduce" in report["others"]
    assert "_horovod_signal" in stacks_of(report, 0)


@pytest.mark.slow
def test_a_rank_hung_in_a_kernel_without_ptrace(jobs, new_driver, program, no_ptrace):
    settings = {"launcher": without_ptrace(no_ptrace, ranks=3), "env": {"LD_LIBRARY_PATH": str(new_driver)}}
    assert_ended(jobs.run_program(*program, timeout=None, **settings), "gpu_hang", [2])


@pytest.mark.slow
def test_the_scores_are_those_of_plain_horovod(jobs):
    by_steps = CONFIG.replace("horovod_param_sync_time_diff = 100.0", "horovod_param_sync_step = 4")
    scores = []
    for name, protection in (("plain", ""), ("safe", "import hvdsafe\nhvdsafe.protect()\n")):
        config = jobs.folder / f"{name}.config"
        config.write_text(by_steps.replace("returnn-models", name) + protection)
        outcome = jobs.run_program("-m", "returnn", config, "++hvdsafe_timeout", "5", timeout=None)
        assert_survived(outcome, jobs) if protection else assert_finished(outcome, jobs)
        scores.append([line for line in (jobs.folder / name / "scores").read_text().splitlines() if "_score" in line])
    assert scores[0] == scores[1] and len(scores[0]) == 6


@pytest.mark.slow
def test_a_misspelt_flag_is_refused(jobs):
    config = jobs.folder / "typo.config"
    config.write_text(CONFIG + "import hvdsafe\nhvdsafe.protect()\n")
    outcome = jobs.run_program("-m", "returnn", config, "++hvdsafe_timout", "5", launcher=[])
    assert outcome.status == 1 and outcome.survivors == []
    assert "Did you mean 'hvdsafe_timeout'?" in outcome.log
