"""What must work on every stack, from the installed wheel."""

import json
import re
import subprocess
import sys

import pytest

import hvdsafe
from hvdsafe.drill.launch import beside_python
from tests.jobs.harness import LIMIT, ROOT, assert_ended, assert_survived, killed_by, victim, without_ptrace
from tests.jobs.random_faults import assert_checkpoints_are_whole_steps
from tests.stacks.versions import HOROVOD, TENSORFLOW, TORCH
from tests.standins import build

GLOO = [beside_python("horovodrun"), "--gloo", "-np", "2"]


@pytest.mark.parametrize("drill", ["stuck", "input_stall", "exception", "killed", "early_exit"])
def test_drill(jobs, drill):
    result = jobs.command("drill", drill, "--framework=tensorflow")
    assert result.returncode == 0 and result.stdout.startswith("passed"), result.stdout + result.stderr


@pytest.mark.skipif(not TORCH, reason="this stack has no PyTorch")
@pytest.mark.parametrize("drill", ["stuck", "input_stall", "early_exit"])
def test_drill_on_pytorch(jobs, drill):
    result = jobs.command("drill", drill, "--framework=torch")
    assert result.returncode == 0 and result.stdout.startswith("passed"), result.stdout + result.stderr


def test_sessions_with_validation_iterate_barrier_and_cuda_synchronize(jobs, new_driver):
    env = {"LD_LIBRARY_PATH": str(new_driver)}
    outcome = jobs.run("any_tensorflow.sessions_with_validation_and_votes", env=env)
    assert_survived(outcome, jobs)
    assert "cannot fully follow" not in outcome.log


def test_work_on_a_thread_is_a_sign_of_life(jobs):
    assert_survived(jobs.run("healthy.rank_0_waits_for_a_thread"), jobs, spared_by="computing in Python")


@pytest.mark.parametrize("has_ptrace", [True, False])
def test_a_session_whose_pipeline_runs_without_end(jobs, no_ptrace, has_ptrace):
    launcher = None if has_ptrace else without_ptrace(no_ptrace, ranks=2)
    assert_ended(jobs.run("any_tensorflow.session_filters_for_ever", launcher=launcher, timeout=3), "input_stall", [1])


def test_a_thread_s_error_is_quoted(jobs):
    report = assert_ended(jobs.run("hangs.loader_thread_dies"), "stuck", [0])
    assert "ValueError: the drill's exception" in report["why"]


def test_tf_function(jobs):
    outcome = jobs.run("any_tensorflow.functions_validate_then_hang")
    assert "tf.function" in assert_ended(outcome, "stuck", [1], frame="block_for_ever")["where"]
    assert outcome.log.count("validated") == 2


def test_an_eager_iterator(jobs):
    report = assert_ended(jobs.run("any_tensorflow.eager_iterator_hangs"), "input_stall", [1])
    assert "tf.data iterator" in report["where"] and "in allreduce" in report["others"]


def test_keras_in_graph_mode(jobs):
    outcome = jobs.run("any_tensorflow.graph_mode_keras_validates_then_hangs")
    report = assert_ended(outcome, "stuck", [1], frame="block_for_ever")
    assert "allreduce" in report["others"] and "(epoch 2, step 3" in report["where"]
    assert outcome.log.count("validated") == 2


@pytest.mark.skipif(TENSORFLOW >= (2, 16), reason="this TensorFlow has no Estimator")
def test_an_estimator_whose_input_never_yields(jobs):
    outcome = jobs.run("any_tensorflow.estimator_without_input")
    assert_ended(outcome, "input_stall", [1], frame="block_for_ever")


@pytest.mark.parametrize("path", ["gloo", "no mpi4py", "one thread"])
def test_devices_can_be_chosen_after_init(jobs, path):
    launcher, env = GLOO if path == "gloo" else None, {"HOROVOD_MPI_THREADS_DISABLE": str(int(path == "one thread"))}
    outcome = jobs.run("any_tensorflow.devices_are_chosen_after_init", path, launcher=launcher, env=env)
    report = assert_ended(outcome, "stuck", [1], status=1 if launcher else 75, frame="block_for_ever")
    assert outcome.log.count("trained") == 2 and "job" in report  # so the monitors had met


def test_a_deadline_before_the_monitors_have_met(jobs):
    outcome = jobs.run("any_tensorflow.late_for_the_first_barrier_without_mpi4py")
    assert_ended(outcome, "stuck", [1])
    assert outcome.log.count("mpi4py does not load") == 1


def test_an_init_that_was_imported_earlier_is_protected(jobs):
    outcome = jobs.run("any_tensorflow.imported_before_protect", ranks=1)
    assert_survived(outcome, jobs)
    assert "protected" in outcome.log


def test_horovod_s_mpi_errors_stay_fatal_and_those_of_mpi4py_do_not(jobs):
    env = {"LD_PRELOAD": str(build.preloaded("count_fatal_duplicates", jobs.folder))}
    outcome = jobs.run("any_tensorflow.mpi_errors_stay_fatal", ranks=1, env=env)
    assert_survived(outcome, jobs)
    assert "fatal communicators: True" in outcome.log


@pytest.mark.parametrize("used", ["used", "unused"])
def test_a_hook_that_does_not_fit_leaves_timeout_on(jobs, used):
    outcome = jobs.run("any_tensorflow.hooks_do_not_fit", used)
    assert_ended(outcome, "stuck", [1], frame="block_for_ever")
    assert outcome.log.count("survived") == 2
    assert outcome.log.count("cannot fully follow") == outcome.log.count("follow Session.run") == (used == "used")


@pytest.mark.skipif(TENSORFLOW < (2, 16), reason="this TensorFlow has no Keras 3")
@pytest.mark.parametrize(("legacy", "warnings"), [("0", 1), ("1", 0)])
def test_keras_3_gets_one_warning(jobs, legacy, warnings):
    outcome = jobs.run("any_tensorflow.keras_optimizer", env={"TF_USE_LEGACY_KERAS": legacy})
    assert_survived(outcome, jobs)
    assert outcome.log.count("averages no gradients") == outcome.log.count("TF_USE_LEGACY_KERAS=1") == warnings


@pytest.mark.skipif(HOROVOD >= (0, 23), reason="this Horovod has process sets")
def test_process_sets_on_a_horovod_without_them(jobs):
    assert "needs Horovod 0.23" in jobs.run("any_tensorflow.process_sets", ranks=1).log


def test_doctor_and_version(jobs):
    assert jobs.command("--version").stdout == f"hvdsafe {hvdsafe.__version__}\n"
    outcome = jobs.run_program("-m", "hvdsafe", "doctor", "--json", ranks=1, env={"TF_USE_LEGACY_KERAS": "0"})
    findings = {finding["check"]: finding for finding in json.loads(outcome.log)["findings"]}
    assert outcome.status == 0, outcome.log
    assert "tensorflow {}.{}".format(*TENSORFLOW) in findings["versions"]["finding"]
    assert "Python {}.{}".format(*sys.version_info) in findings["versions"]["finding"]
    assert "tf.function, Session.run, Keras in graph mode" in findings["covered"]["finding"]
    assert ("keras" in findings) == (TENSORFLOW >= (2, 16))


def test_after_a_fault_at_any_point_of_a_session_s_step_the_checkpoint_is_a_whole_step(jobs):
    # The oldest stack has Open MPI 3, which aborts the other ranks a second after a kill.
    assert_checkpoints_are_whole_steps(jobs, "Session", **({"kinds": ["hang"]} if TENSORFLOW < (2, 0) else {}))


def test_hvdsafe_run_knows_this_mpirun_by_its_name_and_gives_each_rank_a_supervisor(jobs):
    (jobs.folder / "parent.py").write_text("import psutil; print('parent:', psutil.Process().parent().cmdline())")
    outcome = jobs.run_program("-m", "hvdsafe", "run", "parent.py", timeout=20)
    assert outcome.status == 0 and outcome.log.count("parent:") == 2, outcome.log
    assert not re.search(r"parent: \['[^']*(mpirun|orterun|prterun)", outcome.log), outcome.log


@pytest.mark.skipif(TENSORFLOW < (2, 0), reason="the ready savers need eager mode")
def test_a_rescued_checkpoint_has_the_counter_and_the_weights_of_one_step(jobs):
    outcome = jobs.run_program("-m", "hvdsafe", "run", *victim("unattended.counts_in_a_compiled_step"))
    assert assert_ended(outcome, "crash", [0], killed_by(9))["rescue"]["outcome"] == "saved", outcome.log
    show = "import tensorflow as tf; read = tf.train.load_checkpoint('saved').get_tensor; "
    show += "print(*(read(name + '/.ATTRIBUTES/VARIABLE_VALUE') for name in ('count', 'weight')))"
    assert subprocess.check_output([sys.executable, "-c", show], cwd=jobs.folder, timeout=LIMIT).split() == [
        b"5",
        b"5.0",
    ]


@pytest.mark.skipif(not TORCH, reason="this stack has no PyTorch")
def test_pytorch_resumes_from_its_ready_saver_after_a_kill_in_the_backward_pass(jobs):
    program = ("-m", "hvdsafe", "run", ROOT / "benchmarks/resuming_job.py", "torch")
    outcome = jobs.run_program(*program, json.dumps([["kill", 1, 7, "backward"]]))
    assert assert_ended(outcome, "crash", [1], killed_by(9))["rescue"]["outcome"] == "saved", outcome.log
    assert jobs.run_program(*program, "[]").status == 0
    assert (jobs.folder / "steps").read_text().split() == [str(step) for step in range(1, 31)]


def test_a_late_hook_works_with_the_wrapt_that_this_tensorflow_pins(tmp_path):
    (tmp_path / "imported_late.py").write_text("def train(steps): print(__spec__.origin == __file__)")
    program = (
        "from hvdsafe.adapters import late_hooks\n"
        "late_hooks.install([late_hooks.Place('imported_late', '', 'train', before=print)])\n"
        "from imported_late import train\n"
        "train(3)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, timeout=60) == b"3\nTrue\n"
