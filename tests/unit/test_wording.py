"""What the first lines of a report say."""

import dataclasses
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hvdsafe
from hvdsafe.adapters.error_text import describe
from hvdsafe.cli.main import main
from hvdsafe.cli.status import view
from hvdsafe.diagnosis.roles import Job
from hvdsafe.drill.faults import FAULTS
from hvdsafe.model.evidence import (
    Blocker,
    Evidence,
    Kernel,
    LastWords,
    NativeFrame,
    NativeThread,
    PythonFrame,
    PythonThread,
)
from hvdsafe.model.state import Failure
from hvdsafe.options import Options
from hvdsafe.report import build, render, sides
from hvdsafe.retry import restart_causes
from tests.unit.states import LIMITS, changed, job, verdict_on

OPTIONS = [option.name for option in dataclasses.fields(Options)]
IN_TRAIN = Evidence(python=(PythonThread("MainThread", True, 1, (PythonFrame("/u/train.py", 7, "train"),)),))


def report_on(states, evidence=IN_TRAIN):
    return build.build(verdict_on(600, states), Job(600, states, LIMITS), {1: evidence}, {})


def stuck(**fields):
    waiting, hung = job(600, "allreduce", "python")
    return [waiting, changed(hung, **fields)]


@pytest.mark.parametrize(
    ("fields", "progress"),
    [
        ({"step": 234, "counts_calls": True, "step_time": 0.03}, "after 234 calls"),
        ({"step": 50, "step_time": 0.167}, "step 50; steps take 167ms"),
        ({"step": 234, "counts_calls": True, "position": "epoch 3, step 50"}, "epoch 3, step 50"),
    ],
)
def test_only_the_program_s_own_count_is_called_a_step(fields, progress):
    assert report_on(stuck(**fields))["where"] == f"train.py:7 in train ({progress})"


def test_the_user_s_function_comes_before_the_call_that_runs_it():
    frames = (
        PythonFrame("/site-packages/tensorflow/ops/script_ops.py", 1, "call"),
        PythonFrame("/u/data.py", 9, "read"),
    )
    evidence = Evidence(python=(*IN_TRAIN.python, PythonThread("(foreign)", False, 1, frames)))
    waiting, hung = job(600, "allreduce", "step")
    report = report_on([waiting, changed(hung, name='Session.run with allreduce "DistributedAdam/cond"')], evidence)
    assert report["where"] == "data.py:9 in read, during Session.run (step 0)"
    assert "thread (started by native code):" in render.in_full(report) and "foreign" not in render.in_full(report)


def test_a_native_reader_s_file_is_named_only_while_training_waits_for_the_framework():
    evidence = dataclasses.replace(IN_TRAIN, blockers=(Blocker("77", "the file /mnt/a.tfrecord", False, True),))
    assert "waiting for the file /mnt/a.tfrecord" in report_on(job(600, "allreduce", "input"), evidence)["where"]
    assert "/mnt" not in report_on(stuck(), evidence)["where"]


@pytest.mark.parametrize("evidence", [IN_TRAIN, Evidence(traceback=IN_TRAIN.main_frames)])
def test_the_kernel_follows_the_line_of_a_live_or_a_failed_rank(evidence):
    evidence = dataclasses.replace(evidence, kernels=(Kernel("conv", 0),))
    assert report_on(stuck(), evidence)["where"] == "train.py:7 in train, kernel conv (step 0)"


def test_a_blocked_rank_is_not_advised_a_section():
    assert "section" not in report_on(stuck())["next"]


@pytest.mark.parametrize("tail", [(), ("Aborted",)])
def test_last_output_is_mentioned_only_if_there_is_some(tail):
    report = report_on(
        job(600, "allreduce", ("python", "crashed")), Evidence(last_words=LastWords("", False, False, tail))
    )
    assert ("last output" in report["next"]) == ("Last output" in render.for_log(report, "")) == bool(tail)


@pytest.mark.parametrize("missing", [(), (("0", "weights"),), (("0", "weights"), ("1", "gradients"))])
def test_a_caught_error_breaks_a_tie_whatever_horovod_has_said_so_far(missing):
    first, second = job(600, "step", "step")
    first = changed(first, stall=missing, stall_at=500.0)
    report = report_on([first, changed(second, name="tf.function restore", last_error="ValueError: bad batch")])
    assert (report["cause"], report["culprits"]) == ("mismatch", [1]) and "ValueError: bad batch" in report["why"]


@given(st.lists(st.text("ab;,() ", max_size=40), max_size=20).map(" ".join))
def test_headline_lines_are_short_and_lose_no_word(why):
    lines = list(render.headline({"summary": "", "why": why}))
    assert max(map(len, lines)) <= 120
    assert " ".join(line[9:] for line in lines[1:]).split() == why.split()


def test_idle_threads_and_the_interpreter_are_folded_except_for_one_rank():
    interpreter = tuple(NativeFrame(name, "python3.11") for name in ("Py_RunMain", "_PyEval_EvalFrameDefault"))
    pool = NativeThread("tf_Compute", False, 8, (NativeFrame("Eigen::ThreadPool::WaitForWork", "libtensorflow.so"),))
    main = NativeThread("python", True, 1, (*interpreter, NativeFrame("read", "libc.so.6")))
    report = report_on(stuck(), Evidence(native=(main, pool)))
    in_full, alone = render.in_full(report), render.one_rank(report, 1)
    assert "... 2 frames of the interpreter\n    read" in in_full and "Idle native threads: 8 (tf_Compute)" in in_full
    assert all(symbol in alone and symbol not in in_full for symbol in ("Py_RunMain", "WaitForWork"))


def test_status_shows_short_times_as_they_are():
    states = stuck(since=600.0, since_lag=0.15, step_time=0.167, step=234, counts_calls=True)
    entries = [build.rank_entry(Job(600.002, states, LIMITS), state) for state in states]
    assert view({"ranks": entries, "awaited": []}, 120)[-1].split()[3:] == [
        "234",
        "calls",
        "167ms",
        "Python",
        "code",
        "152ms",
        "-",
    ]


@pytest.mark.parametrize(
    ("words", "names"),
    [([], OPTIONS), (["run"], OPTIONS), (["drill"], FAULTS), (["retry"], restart_causes.parse("all"))],
)
def test_help_lists_what_can_be_chosen(capsys, words, names):
    with pytest.raises(SystemExit):
        main([*words, "--help"])
    assert set(names) <= set(re.findall(r"^  (\w+) ", capsys.readouterr().out, re.MULTILINE))


def test_the_help_of_init_lists_the_options():
    assert all(f"    {name} (" in hvdsafe.init.__doc__ for name in OPTIONS)


OOM = "OOM when allocating tensor with shape[8,1024]"
STACK = "\n\nOriginal stack trace for 'random':\n  File \"a.py\", line 3, in <module>\n    run()\n"


@pytest.mark.parametrize(
    "text",
    [
        f"{OOM}\n\t [[node random]]\nHint: If you want to see a list of allocated tensors, add an option.{STACK}",
        f"Graph execution error:\n\nDetected at node 'r':\n    File \"a.py\"\n      run()\nNode: 'r'\n{OOM}\n"
        f"\t [[{{{{node r}}}}]]\nHint: This isn't available when running in Eager mode.\n{STACK}",
        f"2 root error(s) found.\n  (0) RESOURCE_EXHAUSTED: {OOM}\n\t [[r]]\n  (1) CANCELLED: gone\n0 successful ops.",
        f'in user code:\n\n    File "a.py", line 3, in f  *\n        run()\n\n    MemoryError: {OOM}\n',
        OOM.replace(" tensor", "\ntensor"),
        "{{function_node __inference_<lambda>_27}} " + OOM,
    ],
)
def test_an_error_is_quoted_by_its_message(text):
    assert describe(MemoryError(text)) == f"MemoryError: {OOM}"


def test_an_error_is_quoted_without_the_secrets_of_its_urls():
    text = "403 for 'https://me:word@data.example/shard-7?X-Signature=abc&t=1'. Is it there? x=1"
    assert describe(OSError(text)) == "OSError: 403 for 'https://...@data.example/shard-7?...'. Is it there? x=1"


@pytest.mark.parametrize(("counts_calls", "variable"), [(False, "SYNC_STEPS"), (True, "CUDA_LAUNCH_BLOCKING")])
def test_sync_steps_is_advised_only_to_a_program_that_calls_step(counts_calls, variable):
    faulted = stuck(failure=Failure.GPU_FAULT, failure_text="illegal address", failed_at=1.0, counts_calls=counts_calls)
    assert variable in report_on(faulted)["next"]


@pytest.mark.parametrize(("status", "cause"), [(1, "exception"), (0, "early_exit")])
def test_a_rank_that_exits_with_a_failure_after_a_caught_error_has_failed_of_it(status, cause):
    states = job(600, ("python", "echoed"), ("python", "finished"))
    assert report_on([states[0], changed(states[1], status=status, last_error="Bad: op")])["cause"] == cause


@pytest.mark.parametrize(
    ("in_step", "in_barrier", "fewer"),
    [
        ("optimizer step 60", "optimizer step 59", True),
        ("epoch 1, step 50", "epoch 1", True),
        ("epoch 1, step 50", "epoch 2, step 1", True),
        ("step 99", "step 100", False),  # the rank in the step has not counted it yet
        ("epoch 1, step 6", "epoch 1, step 5", False),  # a callback's collective
        ("epoch 2, step 0", "epoch 2", False),
    ],
)
def test_which_side_of_a_mismatch_has_made_fewer_steps(in_step, in_barrier, fewer):
    stepping, waiting = job(600, "step", "barrier")
    found = sides.shortfall(
        Job(600, [changed(stepping, position=in_step), changed(waiting, position=in_barrier)], LIMITS)
    )
    assert (found and found.ranks) == ((1,) if fewer else None)
