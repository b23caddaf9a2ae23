"""The kinds of waiting, on samples as the monitor takes them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdsafe.diagnosis.waiting import StallJudge
from hvdsafe.model.evidence import Context, ContextState, NativeFrame, StreamState, TracedThread
from hvdsafe.model.samples import Awaited, Examination, Kind, Sleep
from tests.unit.cases import (
    ADVANCING,
    BLOCKED,
    CASES,
    COMPANY,
    COMPUTES,
    MAIN,
    OPAQUE,
    OTHER,
    POLLING,
    SEQUENCES,
    TRICKLES,
    awaited,
    main,
    sample,
    strongest,
    under_load,
    worker,
)

pytestmark = pytest.mark.portable


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=10)
@given(st.sets(st.sampled_from(COMPANY)), st.sampled_from([1, 2, 5]))
def test_neither_company_nor_load_changes_the_kind(name, company, load):
    seen, expected = CASES[name]
    load = 1 if name == "polls very often" else load  # it then wants a core as a computation does
    workers = tuple(under_load(found, load) for found in (*seen.workers, *company))
    assert strongest(seen._replace(workers=workers)) is expected


@pytest.mark.parametrize("name", SEQUENCES)
def test_samples_in_sequence(name):
    samples, expected = SEQUENCES[name]
    assert strongest(*samples) is expected


@pytest.mark.parametrize("load", [10, 100, 1000])
def test_a_computation_that_gets_little_of_the_cpu_is_still_one(load):
    assert strongest(sample(under_load(main(**COMPUTES, ran_python=True), load))) is OPAQUE


@pytest.mark.parametrize(
    ("sleep", "is_in_loop", "prints", "expected"),
    [
        (Sleep.LOCK, True, 20, BLOCKED),
        (Sleep.TIMER, False, 20, BLOCKED),
        (Sleep.TIMER, True, 0, BLOCKED),
        (Sleep.TIMER, True, 1, POLLING),
    ],
)
def test_among_a_timer_s_signals_prints_count_only_for_a_loop_that_sleeps(sleep, is_in_loop, prints, expected):
    writes = {"written": 20 + 9 * prints, "write_calls": 20 + prints}
    training = main(sleep=sleep, cpu=0.001, wakeups=22, python={"is_in_loop": is_in_loop}, **writes)
    assert strongest(sample(training, was_interrupted=True)) is expected


@pytest.mark.parametrize(
    ("earlier", "expected"),
    [([], POLLING), ([Sleep.TIMER, Sleep.TIMER, Sleep.LOCK], POLLING), ([Sleep.LOCK], BLOCKED)],
)
def test_among_a_timer_s_signals_a_thread_that_waits_for_a_core_is_judged_by_its_usual_sleep(earlier, expected):
    judge = StallJudge()
    for now, sleep in enumerate([*earlier, Sleep.UNKNOWN]):
        training = main(sleep=sleep, cpu=0.001, wakeups=22, python={"is_in_loop": True}, written=29, write_calls=21)
        findings = judge.judge(now, sample(training, was_interrupted=True))
    assert [finding.waiting for _, finding in findings] == [expected]


@pytest.mark.parametrize(
    ("training", "is_python_wait", "expected"),
    [
        ({"sleep": Sleep.TIMER, "wakeups": 10}, False, OPAQUE),
        ({"sleep": Sleep.CHILD}, False, OPAQUE),
        ({"sleep": Sleep.LOCK}, False, BLOCKED),
        ({"sleep": Sleep.POLL, "wakeups": 1}, True, BLOCKED),
    ],
)
def test_a_wait_that_names_nothing_leads_to_what_was_started_since_the_last_step(training, is_python_wait, expected):
    child = worker(OTHER, Kind.CHILD, is_new=True, started_by=MAIN, **TRICKLES)
    assert strongest(sample(main(**training), child, awaited=Awaited(is_python_wait=is_python_wait))) is expected


def stack(*frames):
    return TracedThread(OTHER, "python", (), tuple(NativeFrame(*frame.split("@")) for frame in frames))


CUDA_WAIT = stack("Conv2DOp::Compute(@libtf.so", "cuEventSynchronize@libcuda.so.1", "clock_gettime@libc.so.6")
FILTER = stack("IteratorGetNextOp::DoCompute(@libtf.so", "ShuffleDatasetOp::@libtf.so", "FilterDatasetOp::@libtf.so")
MATRIX = stack("MatrixSquareRootOp::Compute(@libtf.so", "Eigen::gebp_kernel@libtf.so")


@pytest.mark.parametrize(
    ("stacks", "gpu", "expected"),
    [
        ([CUDA_WAIT, CUDA_WAIT], None, BLOCKED),
        ([CUDA_WAIT, CUDA_WAIT], ContextState.IDLE, OPAQUE),
        ([CUDA_WAIT, MATRIX], None, OPAQUE),
        ([], ContextState.PENDING, BLOCKED),
        ([], ContextState.IDLE, OPAQUE),
        ([MATRIX], None, OPAQUE),
        ([stack("cuModuleLoadData@libcuda.so.1", "???@libnvidia-ptxjitcompiler.so.1")], None, OPAQUE),
        ([stack("PMPI_Allreduce@libmpi.so.40", "opal_progress@libopen-pal.so.80")], None, BLOCKED),
        ([stack("PMPI_File_write@libmpi.so.40", "memcpy@libc.so.6")], None, OPAQUE),
        ([stack("work@libuser.so", "pthread_spin_lock@libc.so.6")], None, BLOCKED),
        ([FILTER, FILTER], None, BLOCKED),
        ([stack("IteratorGetNextOp::DoCompute(@libtf.so", "ShuffleDatasetOp::@libtf.so")], None, OPAQUE),
    ],
)
def test_an_examination_tells_a_wait_from_a_computation(stacks, gpu, expected):
    contexts = () if gpu is None else (Context(0, gpu, StreamState.UNKNOWN),)
    examination = Examination(contexts, tuple((thread,) for thread in stacks))
    seen = sample(worker(OTHER, Kind.NATIVE, **COMPUTES), in_framework=True)
    assert strongest(seen, examination=examination) is expected


@pytest.mark.parametrize(
    ("spinner", "call", "expected"),
    [
        (worker(OTHER, Kind.NATIVE, **COMPUTES), {"reads_input": True, "is_first_run": True}, BLOCKED),
        (worker(OTHER, Kind.NATIVE, **COMPUTES), {}, OPAQUE),
        (worker(OTHER, Kind.PYTHON, **COMPUTES), {"reads_input": True}, OPAQUE),
        (main(**COMPUTES), {"reads_input": True}, BLOCKED),
        (main(**COMPUTES), {"reads_input": True, "is_first_run": True}, OPAQUE),
        (main(**COMPUTES, python={"waits_for_ranks": True}), {}, BLOCKED),
    ],
)
def test_without_ptrace_the_call_has_to_say(spinner, call, expected):
    assert strongest(sample(spinner, in_framework=True, **call), examination=Examination()) is expected


def finding_of(seen):
    return StallJudge().judge(0, seen)[-1][1]


def test_the_reason_names_the_worker_and_the_rate():
    finding = finding_of(awaited(worker(OTHER, sleep=Sleep.SOCKET, sent=12e6)))
    assert finding.reason == 'its thread "worker" is sending (12 MB/s)'


@pytest.mark.parametrize(
    ("written", "write_calls", "storage_written", "expected"),
    [
        (105, 5, 0, (POLLING, "printing")),
        (105, 5, 4096, (POLLING, "printing")),  # one of the lines has begun a new page of the log
        (2000, 1, 4096, (OPAQUE, "writing")),
        (200_000, 1000, 200_704, (ADVANCING, "writing")),
    ],
)
def test_a_print_is_the_same_sign_whether_the_log_is_a_pipe_or_a_file(written, write_calls, storage_written, expected):
    writes = {"written": written, "write_calls": write_calls, "storage_written": storage_written}
    finding = finding_of(sample(main(sleep=Sleep.TIMER, wakeups=5, **writes)))
    assert finding.waiting is expected[0] and expected[1] in finding.reason
