"""What the calls in the GPUs' queues tell, and how they are read from PyTorch's flight recorder."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdsafe.adapters.torch.torch_recorder import Group, call_of, telling_entries
from hvdsafe.diagnosis import calls, deadlines, stacks, warnings
from hvdsafe.diagnosis.refine import refine
from hvdsafe.diagnosis.roles import Job
from hvdsafe.diagnosis.rules import diagnose
from hvdsafe.model.causes import Cause
from hvdsafe.model.evidence import Evidence, LastWords, NativeFrame, NativeThread
from hvdsafe.model.signatures import Signature
from hvdsafe.model.state import FINISHING_KERNELS, Call, CallState, Count, Doing, Failure
from hvdsafe.report import headline, stall
from tests.unit.states import LIMITS, at_work, changed, state, verdict_on
from tests.unit.test_gpus import HUNG, IDLE, SILENT

FINISHED, RUNNING, QUEUED, OPEN = CallState
NETWORK_ERROR = "ncclRemoteError: A call failed possibly due to a network error"


def call(how, number=8, group="all", members="0-2", name="all_reduce of float32[2]"):
    return Call(group, members, number, name, "train.py:7", how, signature=name, has_whole_signature=True)


def member(rank, *calls, now=600, **fields):
    """Without calls, it has finished collective 7 and has queued no other."""
    known = {"calls": (call(FINISHED, 7), *calls)} if calls else {"is_drained": True}
    counts = (Count("all", 9 if calls else 7),)
    return state(
        rank,
        now,
        **{"is_queued": True, "wait_limit": 30.0, "gives_up_after": 600.0, "counts": counts, **known, **fields},
    )


def judged(states, found=None, now=600):
    """Unless `found` says otherwise, every default stream with an unfinished call is stuck."""
    job = Job(now, states, LIMITS)
    evidence = {each.rank: HUNG if each.queue.calls else IDLE for each in states if not each.dead}
    evidence.update(found or {})
    verdict = refine(verdict_on(now, states), job, evidence)
    return (verdict.cause, verdict.culprits), headline.lines(verdict, job, evidence)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.data(), st.integers(2, 6), st.sampled_from(["kernel", "kernel before the call", "host"]), st.booleans())
def test_the_rank_is_named_wherever_the_programs_have_run_to(data, size, fault, is_pytorch_first):
    culprit, members = data.draw(st.integers(0, size - 1)), f"0-{size - 1}"
    places = st.sampled_from(["python", "step", "allreduce", "barrier"])
    states = [member(rank, call(RUNNING, members=members), place=data.draw(places)) for rank in range(size)]
    queued = member(culprit, call(QUEUED, members=members), place=data.draw(places))
    states[culprit] = queued if fault == "kernel" else member(culprit)
    for rank in data.draw(st.sets(st.integers(0, size - 1), min_size=1)) if is_pytorch_first else ():
        if states[rank].queue.calls:
            states[rank] = changed(
                states[rank], died_at=600.0, status=data.draw(st.sampled_from([-6, -11])), gives_up_at=590.0
            )
    outcome, lines = judged(states, {} if fault == "host" or states[culprit].dead else {culprit: HUNG})
    assert outcome == (Cause.STUCK if fault == "host" else Cause.GPU_HANG, (culprit,))
    assert fault == "host" or ("has finished all_reduce of float32[2] (collective 7" in lines["why"])


def test_no_gpu_is_blamed_while_another_rank_is_idle_on_the_host():
    states = [member(0, call(RUNNING, members="0-1")), member(1, call(QUEUED, members="0-1")), member(2)]
    assert judged(states)[0] == (Cause.STUCK, (2,))
    outcome, lines = judged([*states[:2], member(2, place="barrier")])
    assert outcome == (Cause.GPU_HANG, (1,)) and "without that GPU" not in lines["next"]


@pytest.mark.parametrize("how", [QUEUED, OPEN])
def test_where_no_gpu_is_seen_to_wait_none_is_blamed(how):
    assert judged([member(rank, call(how)) for rank in range(3)])[0] == (Cause.UNKNOWN, ())


def test_without_starts_the_group_s_timeout_convicts_no_rank_that_is_level():
    raised = {"failure": Failure.EXCEPTION, "failure_text": "aborted", "failed_at": 600.0, "gives_up_at": 599.0}
    states = [member(0, call(OPEN), **raised), member(1, call(OPEN)), member(2, call(OPEN))]
    assert judged(states)[0] == (Cause.UNKNOWN, ())


@pytest.mark.parametrize("how", [RUNNING, OPEN])
def test_the_minority_of_a_mismatch_is_named_with_both_calls(how):
    odd = call(how, name="broadcast of int64[3]")
    outcome, lines = judged([member(0, call(how)), member(1, odd), member(2, call(how))])
    assert outcome == (Cause.MISMATCH, (1,)) and odd.text in lines["why"] and call(how).text in lines["why"]


def test_another_order_of_groups_is_a_mismatch():
    usual, odd = (call(RUNNING), call(QUEUED, group="other")), (call(RUNNING, group="other"), call(QUEUED))
    assert judged([member(0, *usual), member(1, *usual), member(2, *odd)])[0] == (Cause.MISMATCH, (2,))


def test_a_transfer_that_all_have_started_is_the_network_s_even_if_one_has_its_result():
    states = [member(rank, call(RUNNING)) for rank in range(3)]
    assert judged(states)[0] == (Cause.NETWORK, ())
    assert judged([*states[:2], member(2, call(FINISHED), call(RUNNING, 9))])[0] == (Cause.NETWORK, ())


def test_a_gpu_that_is_idle_is_in_no_call_whatever_the_recorder_says():
    assert judged([member(rank, call(RUNNING)) for rank in range(3)], {1: IDLE})[0] == (Cause.STUCK, (1,))


def test_a_rank_is_not_taken_to_have_finished_while_the_others_counts_move():
    states = [member(0, call(RUNNING), counts=()), member(1), member(2, call(RUNNING), counts=())]
    assert judged(states)[0] == (Cause.STUCK, (1,))


def test_calls_whose_sizes_cannot_be_compared_do_not_convict_the_network():
    uneven = call(RUNNING)._replace(has_whole_signature=False)
    states = [member(0, uneven), member(1, uneven), member(2, uneven._replace(name="of another size", line="a.py:1"))]
    assert judged(states)[0] == (Cause.UNKNOWN, ())


@pytest.mark.parametrize(
    ("places", "found"),
    [(["python", "python"], {0: HUNG, 1: SILENT}), (["python", "barrier", "python"], {0: HUNG, 2: HUNG})],
    ids=["beside a rank that holds the GIL", "beside a rank in a vote"],
)
def test_a_gpu_that_may_wait_in_a_replayed_collective_is_not_blamed(places, found):
    states = [member(rank, place=place) for rank, place in enumerate(places)]
    assert judged(states, found)[0] == (Cause.UNKNOWN, ())


def test_an_old_reading_of_the_queue_convicts_no_gpu():
    past_it = (call(FINISHED), call(RUNNING, 9))
    states = [member(0, *past_it), member(1, call(QUEUED)), member(2, *past_it)]
    assert judged(states, {1: SILENT})[0] == (Cause.STUCK, (1,))


def test_two_messages_between_the_same_ranks_are_no_mismatch():
    payload, header = (
        call(RUNNING, 0, "from 0 to 1", "0-1", "send of 9"),
        call(QUEUED, 0, "from 0 to 1", "0-1", "recv of 1"),
    )
    assert judged([member(0, payload, place="allreduce"), member(1, header)])[0] == (Cause.GPU_HANG, (1,))


def test_the_members_of_a_group_that_is_too_ragged_to_list_follow_from_the_counts():
    waiting = [member(rank, call(RUNNING, members="")) for rank in range(2)]
    assert judged([*waiting, member(2)])[0] == (Cause.STUCK, (2,))
    assert judged([*waiting, member(2, place="barrier", counts=(Count("other", 1),))])[0] == (Cause.NETWORK, ())


def test_a_rank_that_has_begun_to_receive_early_can_still_be_the_stuck_one():
    early, waiting = call(RUNNING, 0, "from 0 to 1", "0-1"), call(RUNNING, 0, "from 1 to 0", "0-1")
    assert verdict_on(600, [member(0, waiting, place="allreduce"), member(1, early)]).culprits == (1,)


@pytest.mark.parametrize(("writer", "expected"), [(1, (Cause.NETWORK, ())), (0, (Cause.CRASH, (1,)))])
def test_the_witness_of_a_network_error_is_no_culprit_but_an_echo_in_a_shared_log_clears_nobody(writer, expected):
    words = LastWords("", False, False, (), network_error=f"[rank{writer}]:[E1231 file.cpp:1] {NETWORK_ERROR}")
    states = [state(0, 9), state(1, 9, died_at=5.0, status=-6), state(2, 9)]
    outcome, lines = judged(states, {1: Evidence(last_words=words)}, now=9)
    assert outcome == expected and (f"rank 1 saw {NETWORK_ERROR}" in lines["why"]) == (writer == 1)


def test_a_network_error_beside_a_lost_host_names_that_host():
    raised = {"failure": Failure.PEER_ERROR, "failure_text": NETWORK_ERROR, "failed_at": 30.0}
    assert judged([state(0, 40, **raised), state(1, 40, trouble="lost")], now=40)[0] == (Cause.UNREACHABLE, (1,))


@pytest.mark.parametrize(("alive_at", "ends_at"), [(0.0, 540), (200.0, 540), (280.0, 580)])
def test_a_blocked_job_ends_ahead_of_the_group_s_timeout_but_not_soon_after_work(alive_at, ends_at):
    def states(now):
        return [member(0, call(RUNNING), now=now, gives_up_at=600.0), member(1, now=now, alive_at=alive_at)]

    assert verdict_on(ends_at - 1, states(ends_at - 1)) is None
    assert verdict_on(ends_at, states(ends_at)).culprits == (1,)


def warning_on(job):
    return stall.warning(warnings.suspicion(job), job, {}, deadlines.quiet_for(job), stall.ending(job, ends_job=True))


def test_no_message_promises_more_than_the_group_s_timeout():
    waiter = member(0, call(RUNNING), now=560, gives_up_at=900.0, gives_up_after=900.0, place="allreduce")
    blocked = Job(560, [waiter, member(1, call(QUEUED), now=560, alive_at=400.0)], LIMITS)
    assert "Suspect: rank 1 on host. Where: in a wait for the GPU" in warning_on(blocked)
    assert deadlines.quiet_limit(blocked)[0] - deadlines.quiet_for(blocked) < 900 - 560
    working = [changed(waiter, seen_at=700), member(1, now=700, **at_work(700.0, FINISHING_KERNELS))]
    reason = diagnose(Job(700, working, LIMITS)).reason
    assert reason.endswith("the job ends in 3m20s (the process group's own timeout).")


def test_a_warning_does_not_suspect_all_ranks():
    assert "No suspect yet" in warning_on(Job(60, [state(rank, 60) for rank in range(3)], LIMITS))


@pytest.mark.parametrize("name", ["pt_tcpstore_uv", "pt_tcpstore"])
def test_the_store_s_thread_does_no_work(name):
    assert Signature.SERVICE_THREAD.is_in(name)


def entries(*rows):
    """Each row is the name, the two sequence numbers, the state and the sizes, as PyTorch 2.14 gives them."""
    frames = [
        {"filename": "/lib/python3.11/site-packages/torch/c10d.py", "line": 1},
        {"filename": "/a/train.py", "line": 7},
    ]
    return [
        {
            "record_id": index, "op_id": index, "pg_id": 0, "process_group": ("0", "default_pg"), "frames": frames,
            "profiling_name": f"nccl:{name}", "collective_seq_id": number, "p2p_seq_id": transfer, "state": how,
            "retired": how == "completed", "is_p2p": " " in name, "input_sizes": sizes, "output_sizes": sizes,
            "input_dtypes": ["BFloat16"] * len(sizes), "output_dtypes": ["BFloat16"] * len(sizes),
        }
        for index, (name, number, transfer, how, sizes) in enumerate(rows)
    ]  # fmt: skip


def test_the_recorder_gives_the_last_finished_and_the_oldest_unfinished_call():
    recorded = entries(
        ("all_reduce", 0, 0, "scheduled", [[2]]),  # it has raised an error, and the program has gone on
        ("all_reduce", 1, 0, "completed", [[2]]),
        ("send 0->1", 1, 1, "scheduled", [[3]]),  # the entry that closes its batch speaks for it
        ("coalesced", 1, 1, "completed", []),
        ("_allgather_base", 2, 1, "completed", [[4, 8]]),
        ("all_reduce_barrier", 3, 1, "started", [[1]]),
        ("broadcast", 4, 1, "scheduled", [[2]]),
        ("recv 0<-1", 4, 2, "scheduled", [[3]]),
    )
    calls = [call_of(*pair, {"0": Group("the pair", [4, 6], 600.0, 0)}, "") for pair in telling_entries(recorded)]
    assert [(found.state, found.text) for found in calls] == [
        (FINISHED, "send of bfloat16[3] from rank 4 to rank 6 in the pair at train.py:7"),
        (FINISHED, "all_gather of bfloat16[4,8] (collective 2 of the pair) at train.py:7"),
        (RUNNING, "barrier (collective 3 of the pair) at train.py:7"),
        (OPEN, "recv of bfloat16[3] from rank 6 to rank 4 in the pair at train.py:7"),  # timing is off
    ]


def test_a_call_that_was_running_as_the_ranks_began_to_shut_down_is_not_blamed_on_the_network():
    states = [member(rank, call(RUNNING)) for rank in range(3)]
    assert calls.decide(Job(600, states, LIMITS)).cause is Cause.NETWORK
    assert calls.decide(Job(600, [changed(each, doing=Doing.SHUTDOWN) for each in states], LIMITS)) is None


@pytest.mark.parametrize(
    ("libraries", "expected"),
    [
        ("libtorch.so libnccl.so.2 libcuda.so.1 libc.so.6", True),
        ("libtorch.so libnccl.so.2 libc.so.6", False),
        ("libtorch.so libcuda.so.1 libnccl.so.2 libcuda.so.1", False),
    ],
)
def test_only_the_way_into_the_driver_shows_who_has_called_it(libraries, expected):
    thread = NativeThread("python", True, 1, tuple(NativeFrame("f", library) for library in libraries.split()))
    assert stacks.calls_driver_from_network_library(Evidence(native=(thread,))) == expected


def test_a_longer_timeout_is_advised_for_a_rank_that_computes_and_not_for_one_that_spins_on_its_gpu():
    def advice(*own_calls):
        states = [member(0, call(RUNNING), now=400), member(1, *own_calls, now=400, spins=True)]
        return warnings.backend_timeout_warnings(Job(400, [changed(each, wait_limit=600.0) for each in states], LIMITS))

    assert advice() and not advice(call(QUEUED))


@pytest.mark.parametrize("gives_up_at", [599.5, 602.0])
@pytest.mark.parametrize(("own_calls", "cause"), [((call(QUEUED),), Cause.GPU_HANG), ((), Cause.STUCK)])
def test_a_waiter_whose_call_is_aborted_during_the_probe_is_not_blamed(gives_up_at, own_calls, cause):
    waiters = [member(rank, call(RUNNING), gives_up_at=gives_up_at) for rank in (0, 2)]
    assert judged([waiters[0], member(1, *own_calls), waiters[1]], {0: IDLE})[0] == (cause, (1,))
