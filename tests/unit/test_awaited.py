"""The classing of awaited work, on scenes as the monitor measures them. Counters are for one second."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdsafe.diagnosis.awaited import Class, classify, in_words
from hvdsafe.model.evidence import Context, ContextState, NativeFrame, StreamState, TracedThread
from hvdsafe.model.state import Life
from hvdsafe.model.workers import Counters, Examination, Kind, Scene, Sleep, Trail, Use, Worker

pytestmark = pytest.mark.portable
BLOCKED, ADVANCING, OPAQUE, SPINNING = Class
MAIN, OTHER = 1, 2
COMPUTES = {"cpu": 1.0, "user_ticks": 100}
WRITES = {"cpu": 0.001, "wakeups": 10, "written": 41_000, "write_calls": 10, "storage_written": 41_000}
TRICKLES = {"cpu": 0.0001, "wakeups": 5, "read": 320, "read_calls": 5}


def worker(number, kind=Kind.PYTHON, is_steady=False, **fields):
    counts = {name: fields.pop(name) for name in Counters._fields if name in fields}
    done = Counters(**{"runnable": counts.get("cpu", 0.0), **counts})
    habit = Use(done.cpu, done.read + done.written) if is_steady else Use()
    return Worker(number, kind, **{"name": "worker", "done": done, "done_in_stall": done, "habit": habit, **fields})


def main(**fields):
    return worker(MAIN, is_training=True, **{"sleep": Sleep.LOCK, **fields})


def scene(*workers, **fields):
    return Scene(1.0, workers if any(found.is_training for found in workers) else (main(), *workers), **fields)


def awaited(other):
    return scene(other, trail=Trail((MAIN, OTHER)))


def under_load(found, load):
    """A thread gets its share of a core when it wants one, and waits for a time slice after each sleep."""
    done = found.done
    cpu = done.cpu / load if done.runnable >= 0.9 else done.cpu
    runnable = min(done.runnable * load + done.wakeups * 0.001 * (load - 1), 1.0)
    return found._replace(done=done._replace(cpu=cpu, runnable=runnable))


def strongest(seen, looks=20):
    """The strongest class over some looks at the same scene."""
    classes, excess = set(), {}
    for _ in range(looks):
        workers = tuple(found._replace(excess=excess.get(found.id, Use())) for found in seen.workers)
        finding = classify(seen._replace(workers=workers))
        classes.add(finding.class_)
        excess = finding.excess
    return next(found for found in (ADVANCING, OPAQUE, SPINNING, BLOCKED) if found in classes)


SCENES = {
    "on a lock": (scene(), BLOCKED),
    "polls in silence": (scene(main(sleep=Sleep.TIMER, cpu=0.001, wakeups=20)), BLOCKED),
    "waits for a socket": (scene(main(sleep=Sleep.SOCKET)), BLOCKED),
    "waits for an idle child": (awaited(worker(OTHER, Kind.CHILD)), BLOCKED),
    "sleeps while a tracker sends": (scene(main(sleep=Sleep.POLL, sent=600)), BLOCKED),
    "a timer's handler reads": (scene(main(wakeups=9, read=900, read_calls=10, write_calls=5), signals=5), BLOCKED),
    "waits for a fork server's worker": (
        scene(worker(OTHER, Kind.CHILD, family=(OTHER, 3), is_steady=True, **TRICKLES), trail=Trail((MAIN, 3))),
        OPAQUE,
    ),
    "an idle thread begins to upload": (
        scene(worker(OTHER, sleep=Sleep.SOCKET, cpu=0.002, wakeups=9, sent=5e5)),
        ADVANCING,
    ),
    "prints and sleeps": (scene(main(sleep=Sleep.TIMER, wakeups=1, written=80, write_calls=1)), OPAQUE),
    "prints flat out": (scene(main(**COMPUTES, ran_python=True, written=4e6, write_calls=50_000)), OPAQUE),
    "loops in Python": (scene(main(**COMPUTES, ran_python=True)), OPAQUE),
    "rereads cached files": (scene(main(**COMPUTES, ran_python=True, read=1e9, read_calls=1e4)), OPAQUE),
    "gets small messages": (scene(main(sleep=Sleep.SOCKET, wakeups=3)), OPAQUE),
    "reads a trickle": (scene(main(**TRICKLES)), OPAQUE),
    "waits for a trickle": (awaited(worker(OTHER, is_steady=True, **TRICKLES)), OPAQUE),
    "hands out short work": (scene(awaits_another=True), OPAQUE),
    "starts short threads": (scene(main(cpu=0.004, wakeups=60), trail=Trail((MAIN,), is_changing=True)), OPAQUE),
    "starts a thread that never begins": (scene(trail=Trail((MAIN,), is_changing=True)), BLOCKED),
    "forty threads compute by turns": (
        scene(*(worker(n, cpu=0.025, wakeups=200, ran_python=True) for n in range(20, 60)), trail=Trail((MAIN, 20))),
        OPAQUE,
    ),
    "a child computes": (scene(worker(OTHER, Kind.CHILD, is_steady=True, **COMPUTES)), OPAQUE),
    "a sensor has failed": (scene(failed_sensor="no /proc"), OPAQUE),
    "a long native call": (scene(main(**COMPUTES)), SPINNING),
    "a pool computes": (scene(worker(OTHER, Kind.NATIVE, is_steady=True, **COMPUTES), in_framework=True), SPINNING),
    "a filter reads flat out": (
        scene(worker(OTHER, Kind.NATIVE, **COMPUTES, read=1e8, read_calls=400, storage_read=1e8), in_framework=True),
        SPINNING,
    ),
    "writes a checkpoint": (scene(main(**WRITES)), ADVANCING),
    "waits for a steady writer": (awaited(worker(OTHER, is_steady=True, **WRITES)), ADVANCING),
    "an idle thread begins to write": (scene(worker(OTHER, **WRITES)), ADVANCING),
    "downloads": (scene(main(sleep=Sleep.SOCKET, wakeups=50, received=1e6, page_faults=280)), ADVANCING),
    "the kernel drains an upload": (scene(main(sleep=Sleep.POLL, sent=1e5)), ADVANCING),
    "parses files from the disk": (scene(main(**COMPUTES, read=1e7, storage_read=1e7)), ADVANCING),
    "slow storage in a pipeline": (
        scene(worker(OTHER, Kind.NATIVE, habit=Use(0.1, 1e8), read=262_144, read_calls=1), in_framework=True),
        ADVANCING,
    ),
    "refills a buffer": (
        scene(worker(OTHER, Kind.NATIVE, **COMPUTES, page_faults=23_541, memory=9e7), in_framework=True),
        ADVANCING,
    ),
    "logs a shuffle buffer's count": (scene(in_framework=True, shuffle_buffer_grew=True), ADVANCING),
}
COMPANY = [
    worker(10, is_steady=True, cpu=0.01, wakeups=100, written=50_000, write_calls=100, storage_written=50_000),
    worker(11, is_steady=True, cpu=0.08, wakeups=10, read=2e6, read_calls=3000, page_faults=50),
    worker(12, Kind.CHILD, is_steady=True, cpu=0.02, wakeups=20, read=80_000, read_calls=100),
    worker(13, Kind.CHILD, is_new=True, cpu=0.002, wakeups=9, read=1500, written=40, read_calls=5, write_calls=1),
    worker(14, Kind.CHILD, is_new=True, is_newborn=True, started_by=11, cpu=0.3, read=1e5),
    worker(15, Kind.NATIVE, is_steady=True, cpu=0.01, wakeups=500, read=128_000, read_calls=500),
    worker(16, Kind.NATIVE, is_new=True, cpu=1.0, user_ticks=20, system_ticks=80),
    worker(17, Kind.NATIVE, is_new=True, name="cuda-EvtHandlr", **COMPUTES, read=1e6, read_calls=10),
]


@pytest.mark.parametrize("name", SCENES)
@settings(max_examples=20)
@given(st.sets(st.sampled_from(COMPANY)), st.sampled_from([1, 2, 5]))
def test_neither_company_nor_load_changes_the_class(name, company, load):
    seen, expected = SCENES[name]
    workers = tuple(under_load(found, load) for found in (*seen.workers, *company))
    assert strongest(seen._replace(workers=workers)) is expected


@pytest.mark.parametrize("load", [10, 100, 1000])
def test_a_computation_that_gets_little_of_the_cpu_is_still_one(load):
    assert strongest(scene(under_load(main(**COMPUTES, ran_python=True), load))) is OPAQUE


@pytest.mark.parametrize(
    ("sleep", "handler_prints", "own_prints", "expected"),
    [
        (Sleep.LOCK, 20, 0, BLOCKED),
        (Sleep.TIMER, 0, 0, BLOCKED),
        (Sleep.TIMER, 20, 0, BLOCKED),
        (Sleep.TIMER, 0, 1, OPAQUE),
        (Sleep.TIMER, 20, 1, OPAQUE),
        (Sleep.TIMER, 0, 20, OPAQUE),
    ],
)
def test_a_timer_s_signals_and_prints_are_not_the_training_thread_s(sleep, handler_prints, own_prints, expected):
    prints = handler_prints + own_prints
    training = main(sleep=sleep, cpu=0.001, wakeups=22 + own_prints, written=20 + 9 * prints, write_calls=20 + prints)
    assert strongest(scene(training, signals=20)) is expected


@pytest.mark.parametrize(
    ("training", "trail", "expected"),
    [
        ({"sleep": Sleep.TIMER, "wakeups": 10}, Trail(), OPAQUE),
        ({"sleep": Sleep.CHILD}, Trail(), OPAQUE),
        ({"sleep": Sleep.LOCK}, Trail(), BLOCKED),
        ({"sleep": Sleep.POLL, "wakeups": 1}, Trail(ends_in_python=True), BLOCKED),
    ],
)
def test_a_wait_that_names_nothing_leads_to_what_was_started_since_the_last_step(training, trail, expected):
    child = worker(OTHER, Kind.CHILD, is_new=True, started_by=MAIN, **TRICKLES)
    assert strongest(scene(main(**training), child, trail=trail)) is expected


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
    seen = scene(worker(OTHER, Kind.NATIVE, **COMPUTES), in_framework=True, examination=examination)
    assert strongest(seen) is expected


@pytest.mark.parametrize(
    ("spinner", "call", "expected"),
    [
        (worker(OTHER, Kind.NATIVE, **COMPUTES), {"reads_input": True, "is_first_run": True}, BLOCKED),
        (worker(OTHER, Kind.NATIVE, **COMPUTES), {}, OPAQUE),
        (worker(OTHER, Kind.PYTHON, **COMPUTES), {"reads_input": True}, OPAQUE),
        (main(**COMPUTES), {"reads_input": True}, BLOCKED),
        (main(**COMPUTES), {"reads_input": True, "is_first_run": True}, OPAQUE),
        (main(**COMPUTES, waits_for_ranks=True), {}, BLOCKED),
    ],
)
def test_without_ptrace_the_call_has_to_say(spinner, call, expected):
    assert strongest(scene(spinner, in_framework=True, examination=Examination(), **call)) is expected


def test_the_evidence_names_the_worker_and_the_rate():
    finding = classify(awaited(worker(OTHER, name="uploader", sleep=Sleep.SOCKET, sent=12e6)))
    assert in_words(finding.sign) == 'its thread "uploader" is sending (12 MB/s)'


@pytest.mark.parametrize(
    ("written", "write_calls", "storage_written", "expected"),
    [
        (105, 5, 0, (OPAQUE, Life.PRINTING)),
        (105, 5, 4096, (OPAQUE, Life.PRINTING)),  # one of the lines has begun a new page of the log
        (2000, 1, 4096, (OPAQUE, Life.WRITING)),
        (200_000, 1000, 200_704, (ADVANCING, Life.WRITING)),
    ],
)
def test_a_print_is_the_same_sign_whether_the_log_is_a_pipe_or_a_file(written, write_calls, storage_written, expected):
    writes = {"written": written, "write_calls": write_calls, "storage_written": storage_written}
    finding = classify(scene(main(sleep=Sleep.TIMER, wakeups=5, **writes)))
    assert (finding.class_, finding.sign.life) == expected
