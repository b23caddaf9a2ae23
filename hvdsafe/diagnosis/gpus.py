"""Which GPU is hung: a finding for each rank, and a rule over those."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hvdsafe.diagnosis import calls, stacks
from hvdsafe.diagnosis.backend_timeout import was_aborted_for_waiting
from hvdsafe.diagnosis.deadlines import TIME_FOR_THE_END
from hvdsafe.diagnosis.roles import Job, Role
from hvdsafe.model.causes import SAME_TRANSFER, TRAITS, Cause, Refinement
from hvdsafe.model.evidence import NO_EVIDENCE, Context, ContextState, Evidence, StreamState
from hvdsafe.model.signatures import Signature, Term
from hvdsafe.model.state import NEVER, CallState, RankState
from hvdsafe.model.verdict import Verdict
from hvdsafe.util.text import name_ranks, ranks_do

_COLLECTIVES = Term.GPU_COLLECTIVES.text
_DROP_THE_GPU = "look for Xid errors on {host}; restart from the last checkpoint without that GPU"
_CHECK_THE_KERNEL = "no GPU finishes its kernel, so suspect the kernel or its input, and not the hardware"
_NAME_THE_KERNELS = (
    f"compare the suspects' stacks below; HVDSAFE_GPU_DUMP=1 tells a hung kernel from a wait in {_COLLECTIVES}"
)


class Standing(enum.Enum):
    GUILTY = enum.auto()  # its own kernel does not finish
    WAITING = enum.auto()  # it has finished its own work, and waits for other GPUs
    IDLE = enum.auto()
    NOT_KNOWN = enum.auto()


class Symptom(enum.Enum):
    """What shows unfinished work."""

    NONE = ""
    KERNEL = "its dump shows a kernel that does not finish"
    STREAM = "its compute stream is stuck"
    QUEUE = "its GPU does not finish its own work"
    STACK = "an op waits for its own kernel"
    CONTEXT = "its GPU did not finish its queued work"
    DRIVER = f"{Term.GPU_DRIVER.text} does not answer"


class Finding(NamedTuple):
    standing: Standing
    sign: Symptom = Symptom.NONE


def finding_of(job: Job, state: RankState, evidence: Evidence) -> Finding:
    # The strongest evidence decides. An idle context says nothing of a busy one.
    busy = [context for context in evidence.contexts if context.state is not ContextState.IDLE]
    states, streams = {context.state for context in busy}, {context.compute for context in busy}
    kernels = [kernel.name for kernel in evidence.kernels]
    if evidence.contexts and not busy:
        return Finding(Standing.IDLE)
    if kernels:
        only_collectives = all(map(Signature.COLLECTIVE_KERNEL.is_in, kernels))
        return Finding(Standing.WAITING if only_collectives else Standing.GUILTY, Symptom.KERNEL)
    if state.queue.having(CallState.RUNNING):
        return Finding(Standing.WAITING, Symptom.CONTEXT)
    # The queue of a rank that holds the GIL may be out of date.
    if state.queue.is_at_own_work and (busy or calls.is_awaited_in_next_call(job, state)):
        return Finding(Standing.GUILTY, Symptom.QUEUE)
    if state.queue.is_drained and ContextState.PENDING in states:
        return Finding(Standing.NOT_KNOWN, Symptom.QUEUE)  # it may wait in a collective that a graph replays
    if state.groups.is_queued:  # its compute stream waits for collectives too
        streams = set()
    if StreamState.PENDING in streams:
        return Finding(Standing.GUILTY, Symptom.STREAM)
    if streams == {StreamState.IDLE}:
        return Finding(Standing.WAITING, Symptom.CONTEXT)
    if stacks.waits_for_own_kernel(evidence):
        return Finding(Standing.GUILTY, Symptom.STACK)
    if ContextState.PENDING in states:
        return Finding(Standing.NOT_KNOWN, Symptom.CONTEXT)
    return Finding(Standing.NOT_KNOWN, Symptom.DRIVER if ContextState.BLOCKED in states else Symptom.NONE)


def most_troubled(contexts: Sequence[Context]) -> Context | None:
    def trouble(context: Context) -> tuple[bool, bool, bool]:
        state, stream = context.state, context.compute
        return state is ContextState.FAULT, stream is StreamState.PENDING, state is ContextState.PENDING

    return max((context for context in contexts if context.state is not ContextState.IDLE), key=trouble, default=None)


class _Findings:
    def __init__(self, job: Job, evidence: Mapping[int, Evidence]) -> None:
        ranks = [state.rank for state in job.present if job.roles[state.rank] is not Role.FINISHED]
        # One that its backend has killed for waiting may have been waiting for its own kernel.
        ranks += [state.rank for state in job.states if was_aborted_for_waiting(state) or state.queue.unfinished]
        self.job = job
        self.of = {rank: finding_of(job, job.states[rank], evidence.get(rank, NO_EVIDENCE)) for rank in ranks}
        left = [rank for rank in ranks if self.of[rank].standing not in (Standing.WAITING, Standing.IDLE)]
        if len(set(left)) == 1 and self.of[left[0]].sign is Symptom.QUEUE:  # there is no other for it to wait for
            self.of[left[0]] = Finding(Standing.GUILTY, Symptom.QUEUE)
        self.guilty, self.waiting, self.idle, self.not_known = (
            {rank for rank in ranks if self.of[rank].standing is standing} for standing in Standing
        )
        self.unfinished = {rank for rank in ranks if self.of[rank].sign is not Symptom.NONE}
        self.silent = self.not_known - self.unfinished
        self.uncleared = self.guilty | self.not_known


def judge(verdict: Verdict, job: Job, evidence: Mapping[int, Evidence]) -> Verdict:
    """Returns `verdict` itself where the GPUs have nothing to add."""
    faults = _faults(evidence)
    if faults:
        return _blame(verdict, Cause.GPU_ERROR, set(faults), f"its GPU reports {min(faults.values())}")
    found = _Findings(job, evidence)
    if not found.unfinished:
        return _without_unfinished_work(verdict, found)
    is_queued = any(state.groups.is_queued for state in job.states)
    by_queues = _by_queues(verdict, job, found) if is_queued else None
    if by_queues is not None:
        return by_queues
    guilty = _proven_guilty(found)
    if guilty:
        return _blame_guilty(verdict, found, guilty)
    # Ranks leave a stalled transfer at different times, so being in another collective singles nobody out.
    is_singled_out = verdict.cause is not Cause.MISMATCH and len(verdict.culprits) < len(found.of)
    named = set(verdict.culprits) if is_singled_out else set()
    if named & found.idle and not named & found.uncleared and verdict.cause is not Cause.GPU_HANG:
        return verdict._replace(culprits=tuple(sorted(named & found.idle)))  # it is stuck outside its GPU
    # Where collectives are only queued, a rank also falls behind by waiting for one that it has queued earlier.
    named = {rank for rank in named if not job.states[rank].groups.is_queued or rank in found.silent}
    if found.uncleared:
        return _by_elimination(verdict, found, named)
    if is_queued and len(found.of) > 1:  # the calls would have shown a failed transfer
        return (
            verdict
            if verdict.cause is Cause.UNKNOWN
            else _suspect(verdict, found.waiting, f"they wait in {_COLLECTIVES}")
        )
    return _blame_no_gpu(verdict, found)


def _by_queues(verdict: Verdict, job: Job, found: _Findings) -> Verdict | None:
    """Returns the verdict where collectives are queued and no GPU may be blamed."""
    if verdict.cause is Cause.MISMATCH and (found.waiting or calls.decide(job)):
        return verdict  # it rests on the calls that the GPUs are in
    # The other GPUs may wait for such a rank in collectives that the backend does not record, as those of a graph.
    on_the_host = {rank for rank in found.idle if job.roles[rank] is Role.ON_ITS_OWN}
    # The backend's timeout may pass while the GPUs are probed, and aborting a call leaves its GPU idle.
    may_have_aborted = any(NEVER < state.queue.gives_up_at < job.now + TIME_FOR_THE_END for state in job.states)
    if not verdict.final and not may_have_aborted:  # an idle GPU is then in no call, whatever its record says
        on_the_host.update(rank for rank in found.idle if job.states[rank].queue.unfinished)
    if on_the_host:
        return Verdict(Cause.STUCK, tuple(sorted(on_the_host)), verdict.why, (), verdict.final, verdict.status)
    return verdict if verdict.cause is Cause.NETWORK else None


def _faults(evidence: Mapping[int, Evidence]) -> dict[int, str]:
    contexts = [(rank, context) for rank, found in evidence.items() for context in found.contexts]
    return {rank: context.error for rank, context in contexts if context.state is ContextState.FAULT}


def _without_unfinished_work(verdict: Verdict, found: _Findings) -> Verdict:
    if verdict.cause is not Cause.GPU_HANG or found.idle.isdisjoint(verdict.culprits):
        return verdict
    silent = found.silent.intersection(verdict.culprits)
    if silent:
        return verdict._replace(culprits=tuple(sorted(silent)))
    return _blame(verdict, Cause.LATE, set(verdict.culprits), "its GPU has finished the work since")


def _proven_guilty(found: _Findings) -> set[int]:
    # Where several seem guilty and none is cleared, their streams may wait for NCCL too. A kernel's name decides.
    if len(found.guilty) > 1 and found.uncleared == set(found.of):
        return {rank for rank in found.guilty if found.of[rank].sign is Symptom.KERNEL}
    return found.guilty


def _blame_guilty(verdict: Verdict, found: _Findings, guilty: set[int]) -> Verdict:
    sign = next(sign for sign in Symptom if any(found.of[rank].sign is sign for rank in guilty))
    position = calls.position(found.job, found.job.states[min(guilty)])
    reason = f"{sign.value}: it {position}" if position else sign.value
    others = f"; {ranks_do(sorted(found.waiting), 'only waits', 'only wait')} for it" if found.waiting else ""
    blamed = _blame(verdict, Cause.GPU_HANG, guilty, reason + others)
    if any(found.of[rank].sign is Symptom.STACK for rank in guilty):  # few ranks give native stacks, so others may too
        return blamed
    if set(found.of) - guilty - found.waiting:  # the GPU may wait for one of those in a way that cannot be seen
        return blamed
    return blamed._replace(advice=_CHECK_THE_KERNEL if len(guilty) == len(found.of) > 1 else _DROP_THE_GPU)


def _by_elimination(verdict: Verdict, found: _Findings, named: set[int]) -> Verdict:
    """`named` are the ranks that the others wait for on the host."""
    left = found.uncleared & named or found.uncleared
    if len(left) == 1:
        (rank,) = left
        sign = found.of[rank].sign
        is_alone = found.unfinished == left or (rank in named and sign is Symptom.CONTEXT and not found.silent)
        may_wait_unseen = found.job.states[rank].groups.is_queued and len(found.of) > 1
        if is_alone and not may_wait_unseen:
            return _blame(verdict, Cause.GPU_HANG, left, sign.value)
        if rank in named and rank in found.silent:
            return verdict._replace(culprits=(rank,))
    if found.silent and not found.idle:
        reason = f"the GPU probe gave no finding on {name_ranks(sorted(found.silent))}, and no other GPU has finished"
        return _suspect(verdict, found.silent | (named & found.uncleared), reason)._replace(advice=_NAME_THE_KERNELS)
    reason = f"GPU work is unfinished on {name_ranks(sorted(found.unfinished))}"
    reason += f", and a hung kernel looks the same as a wait in {_COLLECTIVES}"
    return _suspect(verdict, found.uncleared, reason)._replace(advice=_NAME_THE_KERNELS)


def _blame_no_gpu(verdict: Verdict, found: _Findings) -> Verdict:
    if len(found.of) == 1:
        return _blame(verdict, Cause.STUCK, found.waiting, "its GPU has unfinished work outside the compute stream")
    whose = f"the GPU of {name_ranks(sorted(found.waiting))}" if found.idle else "each"
    reason = f"every GPU has finished its own work, and {whose} waits in {_COLLECTIVES}, which points to the network"
    suspected = _suspect(verdict, found.waiting, reason)
    if len(found.waiting) == 1:  # that may as well be a kernel on a stream that the probe does not know
        return suspected._replace(advice=_NAME_THE_KERNELS)
    return suspected._replace(cause=Cause.NETWORK, summary="" if found.idle else SAME_TRANSFER)


def _blame(verdict: Verdict, cause: Cause, ranks: set[int], reason: str) -> Verdict:
    return Verdict(cause, tuple(sorted(ranks)), f"{verdict.why}; {reason}", (), verdict.final, verdict.status)


def _suspect(verdict: Verdict, ranks: set[int], reason: str) -> Verdict:
    return _blame(verdict, Cause.UNKNOWN, set(), reason)._replace(suspects=tuple(sorted(ranks)))


def worth_a_dump(verdict: Verdict, job: Job, evidence: Mapping[int, Evidence]) -> list[int]:
    """Returns the ranks whose running kernel would decide or explain this verdict, which has been judged."""
    if verdict.cause is Cause.GPU_ERROR:
        return list(verdict.culprits)
    found = _Findings(job, evidence)
    in_gpu_call = any(stacks.is_in_gpu_call(evidence.get(rank, NO_EVIDENCE)) for rank in found.silent)
    is_about_gpus = verdict.cause is Cause.GPU_HANG or bool(found.unfinished) or in_gpu_call
    is_outside_gpus = bool(verdict.culprits) and found.idle.issuperset(verdict.culprits) and not found.uncleared
    may_be_a_kernel = TRAITS[verdict.cause].refinement is Refinement.GPUS_AND_STACKS or verdict.cause is Cause.NETWORK
    if not may_be_a_kernel or not is_about_gpus or is_outside_gpus:
        return []
    # A rank that seems to wait may have a kernel on a stream that the probe does not know.
    return sorted(found.uncleared or found.waiting)
