"""Which GPU is to blame, as a pure function of the evidence."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdsafe.diagnosis.gpus import worth_a_dump
from hvdsafe.diagnosis.refine import refine
from hvdsafe.diagnosis.roles import Job
from hvdsafe.model.causes import SAME_TRANSFER, Cause
from hvdsafe.model.evidence import (
    Context,
    ContextState,
    Evidence,
    GpuSample,
    Kernel,
    MemoryHolder,
    NativeFrame,
    NativeThread,
    StreamState,
)
from hvdsafe.model.state import Doing, Failure
from hvdsafe.report import headline
from tests.unit.states import LIMITS, PLACES, changed, job, state, verdict_on

pytestmark = pytest.mark.portable


def probed(*contexts, stack=(), kernels=(), **fields):
    """Each context is given as "state stream"."""
    pairs = enumerate(map(str.split, contexts))
    found = tuple(Context(device, ContextState(first), StreamState(second)) for device, (first, second) in pairs)
    native = (NativeThread("worker", False, 1, tuple(NativeFrame(symbol, "lib.so") for symbol in stack)),)
    running = tuple(Kernel(name, 0) for name in kernels)
    return Evidence(contexts=found, native=native if stack else (), kernels=running, **fields)


IDLE, WAITS, HUNG = probed("idle idle"), probed("pending idle"), probed("pending pending")
PENDING, BLOCKED, ERROR = probed("pending unknown"), probed("blocked unknown"), probed("error unknown")
SILENT = Evidence()
CONV = ["tensorflow::Conv2DOp<Eigen::GpuDevice, float>::Compute(tensorflow::OpKernelContext*)", "cuEventSynchronize"]
IN_CONV = probed("pending unknown", stack=CONV)
IN_HOROVOD = probed("pending unknown", stack=["horovod::common::GPUContext::WaitForEvents()", "cuEventSynchronize"])
IN_DEVICE_WAIT = probed("pending unknown", stack=[CONV[0], "cuCtxSynchronize"])
RUNS_NCCL = probed("pending unknown", kernels=["ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevComm*)"])
RUNS_ITS_OWN = probed("pending unknown", kernels=["void conv<128>(float*)"])


def judged(found, places="step"):
    states = job(600, *([places] * len(found) if isinstance(places, str) else places))
    return judged_on(states, found)


def judged_on(states, found):
    whole, evidence = Job(600, states, LIMITS), dict(enumerate(found))
    verdict = refine(verdict_on(600, states), whole, evidence)
    return verdict, headline.lines(verdict, whole, evidence), worth_a_dump(verdict, whole, evidence)


def outcome(verdict):
    return verdict.cause.value, list(verdict.culprits), list(verdict.suspects)


ROWS = {
    "one waits for it in a process set": ([WAITS, HUNG, IDLE, IDLE], ("gpu_hang", [1], [])),
    "two have left a stalled transfer": ([IDLE, IDLE, WAITS, WAITS], ("network", [], [2, 3])),
    "a driver call blocks on a victim": ([WAITS, HUNG, BLOCKED, WAITS], ("gpu_hang", [1], [])),
    "a victim's event destroy blocks": ([WAITS, HUNG, probed("blocked idle"), WAITS], ("gpu_hang", [1], [])),
    "the culprit's probe ends in an error": ([WAITS, ERROR, WAITS, WAITS], ("unknown", [], [1])),
    "the culprit holds the GIL": ([WAITS, SILENT, WAITS, WAITS], ("unknown", [], [1])),
    "the culprit holds the GIL, and streams are not known": ([PENDING, SILENT, PENDING, PENDING], ("unknown", [], [1])),
    "each has an idle context too": ([probed("idle idle", "pending unknown")] * 4, ("unknown", [], [0, 1, 2, 3])),
    "each has an idle context, and one a stuck stream": (
        [probed("idle idle", f"pending {stream}") for stream in ("idle", "pending", "idle", "idle")],
        ("gpu_hang", [1], []),
    ),
    "one stack is in an op": ([IN_HOROVOD, IN_CONV, PENDING, IN_DEVICE_WAIT], ("gpu_hang", [1], [])),
    "it holds the GIL in an op": ([IDLE, probed(stack=CONV), IDLE, IDLE], ("gpu_hang", [1], [])),
    "only one has work": ([IDLE, PENDING, IDLE, IDLE], ("gpu_hang", [1], [])),
    "two have work, and streams are not known": ([PENDING, PENDING, IDLE, IDLE], ("unknown", [], [0, 1])),
    "a driver call blocks in a stalled transfer": ([WAITS, WAITS, BLOCKED, WAITS], ("unknown", [], [2])),
    "every stream is stuck": ([HUNG] * 4, ("unknown", [], [0, 1, 2, 3])),
    "every stream that is seen is stuck": ([HUNG, HUNG, HUNG, BLOCKED], ("unknown", [], [0, 1, 2, 3])),
    "every stack that was taken is in an op": ([IN_CONV] * 9 + [PENDING] * 23, ("unknown", [], list(range(32)))),
    "a sticky error": ([WAITS, probed("fault unknown"), WAITS, WAITS], ("gpu_error", [1], [])),
    "the dumps decide": ([RUNS_NCCL, RUNS_ITS_OWN, RUNS_NCCL, PENDING], ("gpu_hang", [1], [])),
    "every dump shows NCCL": ([RUNS_NCCL] * 4, ("network", [], [0, 1, 2, 3])),
    "every dump shows the program's kernel": ([RUNS_ITS_OWN] * 4, ("gpu_hang", [0, 1, 2, 3], [])),
}


@pytest.mark.parametrize("places", ["step", "python", "allreduce"])
@pytest.mark.parametrize(("found", "expected"), ROWS.values(), ids=ROWS)
def test_culprit_or_victim(found, expected, places):
    verdict, lines, _ = judged(found, places)
    assert outcome(verdict) == expected
    all_wait = all(one in (IDLE, WAITS, RUNS_NCCL) for one in found)
    assert ("points to the network" in lines["why"]) == all_wait


@pytest.mark.parametrize("row", list(ROWS)[:4])
def test_ranks_that_have_gone_on_to_the_next_collective_change_nothing(row):
    found, expected = ROWS[row]
    assert outcome(judged(found, ["allreduce", "allreduce", "barrier", "barrier"])[0]) == expected


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ([WAITS, IDLE, WAITS], ("stuck", [1], [])),
        ([WAITS, SILENT, WAITS], ("stuck", [1], [])),
        ([PENDING] * 3, ("gpu_hang", [1], [])),
        ([PENDING, BLOCKED, PENDING], ("unknown", [], [0, 1, 2])),
        ([HUNG, BLOCKED, WAITS], ("gpu_hang", [0], [])),
        ([IDLE, WAITS, IDLE], ("unknown", [], [1])),
        ([IDLE, ERROR, IDLE], ("stuck", [1], [])),
    ],
)
def test_the_others_wait_for_rank_1_on_the_host(found, expected):
    assert outcome(judged(found, ["allreduce", "python", "allreduce"])[0]) == expected


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ([IDLE, PENDING, IDLE], ("gpu_hang", [1], [])),
        ([WAITS, SILENT, IDLE], ("stuck", [1], [])),
        ([SILENT, PENDING, WAITS], ("unknown", [], [0, 1])),
    ],
)
def test_a_rank_that_waits_for_rank_1_unseen_takes_no_blame_from_it(found, expected):
    assert outcome(judged(found, ["allreduce", "python", "python"])[0]) == expected


def synchronizing(rank):
    return state(rank, 600, doing=Doing.GPU_SYNC, name="cuda_synchronize", overdue="too late", gpu_is_overdue=True)


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ([WAITS, HUNG], ("gpu_hang", [1], [])),
        ([WAITS, WAITS], ("network", [], [0, 1])),
        ([SILENT, IDLE], ("gpu_hang", [0], [])),
        ([IDLE, IDLE], ("late", [0], [])),
    ],
)
def test_the_rank_whose_synchronize_is_overdue_may_be_a_victim(found, expected):
    assert outcome(judged_on([synchronizing(0), state(1, 600, "step")], found)[0]) == expected


contexts = st.sampled_from(
    ["idle idle", "error unknown", *(f"{a} {b.value}" for a in ("pending", "blocked") for b in StreamState)]
)
ranks = st.tuples(st.sampled_from([*PLACES, "synchronize"]), st.lists(contexts, max_size=2), st.booleans())


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(ranks, min_size=1, max_size=5))
def test_a_rank_with_an_idle_compute_stream_is_never_the_culprit_of_a_gpu_hang(drawn):
    places = enumerate(place for place, _, _ in drawn)
    states = [synchronizing(rank) if place == "synchronize" else state(rank, 600, place) for rank, place in places]
    found = [probed(*own, stack=CONV if is_in_op else ()) for _, own, is_in_op in drawn]
    verdict, lines, _ = judged_on(states, found)
    for rank in verdict.culprits if verdict.cause is Cause.GPU_HANG else ():
        streams = {context.compute for context in found[rank].contexts}
        assert streams != {StreamState.IDLE}
        assert "without that GPU" not in lines["next"] or StreamState.PENDING in streams


def test_only_a_gpu_that_shows_what_no_victim_does_is_to_be_dropped():
    assert "without that GPU" in judged([WAITS, HUNG])[1]["next"]
    assert "without that GPU" not in judged([IDLE, PENDING])[1]["next"]
    assert "not the hardware" in judged([RUNS_ITS_OWN] * 2)[1]["next"]


@pytest.mark.parametrize(
    ("found", "places"),
    [
        ([WAITS] * 3, "step"),
        ([SILENT] * 3, "allreduce"),
        ([probed(stack=["horovod::common::MPIAllreduce::Execute(int)", "PMPI_Allreduce"])] * 3, "step"),
    ],
)
def test_the_headline_says_when_all_ranks_are_in_one_transfer(found, places):
    assert judged(found, places)[1]["summary"] == SAME_TRANSFER


@pytest.mark.parametrize(
    ("found", "dumped"),
    [
        ([WAITS, HUNG, IDLE], [1]),
        ([PENDING, PENDING, IDLE], [0, 1]),
        ([WAITS, WAITS, IDLE], [0, 1]),
        ([IDLE, probed(stack=["cuStreamSynchronize"]), IDLE], [1]),
        ([IDLE] * 3, []),
        ([SILENT] * 3, []),
    ],
)
def test_only_suspects_are_dumped(found, dumped):
    assert judged(found)[2] == dumped


@pytest.mark.parametrize(
    ("xids", "advice"),
    [
        ([45, 13], "Xid 13 (logged); that points to the program"),
        ([13, 119, 43], "Xid 119 (logged); that GPU on host needs a reset"),
        ([31, 109, 79, 45], "Xid 79 (logged); that points to the hardware"),
        ([63], "look for Xid errors"),
    ],
)
def test_the_advice_follows_the_worst_xid(xids, advice):
    gpu = GpuSample("0000:01:00.0", xids=tuple((xid, "logged") for xid in xids))
    assert advice in judged([IDLE, probed("pending pending", gpu=gpu)])[1]["next"]


def test_a_rank_s_own_memory_is_no_stranger_s():
    failed = changed(state(0, 600), failure=Failure.EXCEPTION, failure_text="CUDA out of memory", failed_at=0.0)

    def advice(*holders):
        return judged_on([failed], [Evidence(gpu=GpuSample("", holders=holders))])[1]["next"]

    assert advice(MemoryHolder(7, 900, "", True)) == "memory ran out; use smaller batches"
    assert advice(MemoryHolder(7, 900, "", True), MemoryHolder(8, 50, "", False)).endswith("GPU, pid 8 holds 50 MiB")
    assert advice(MemoryHolder(7, 900, ""), MemoryHolder(8, 50, "")).endswith("one of them may be this rank")
