"""Sharpens a verdict with the evidence: the GPU probe, stacks and last words."""

from __future__ import annotations

from collections.abc import Mapping

from hvdsafe.diagnosis import gpus, stacks, transfer_errors
from hvdsafe.diagnosis.certain import blame_early_exit
from hvdsafe.diagnosis.roles import Job, Role
from hvdsafe.model.causes import SAME_TRANSFER, TRAITS, Cause, Refinement
from hvdsafe.model.evidence import NO_EVIDENCE, Evidence
from hvdsafe.model.signatures import Term
from hvdsafe.model.state import Doing
from hvdsafe.model.verdict import Verdict
from hvdsafe.util.text import name_ranks, ranks_do

_CHECK_THE_DRIVER = "read its native stack below, and look for Xid errors on {host}"


def refine(verdict: Verdict, job: Job, evidence: Mapping[int, Evidence]) -> Verdict:
    verdict = _by_refinement(verdict, job, evidence)
    lost = tuple(sorted(rank for rank, found in evidence.items() if found.gpu and found.gpu.lost))
    if lost and verdict.cause is not Cause.GPU_ERROR and TRAITS[verdict.cause].refinement is not Refinement.NONE:
        why = f"{verdict.why}; {Term.GPU_DRIVER.text} has lost the GPU of {name_ranks(lost)}"
        return Verdict(Cause.GPU_ERROR, lost, why, (), verdict.final, verdict.status)
    if verdict.cause is Cause.UNKNOWN and verdict.summary == SAME_TRANSFER:
        verdict = verdict._replace(cause=Cause.NETWORK)
    return transfer_errors.judge(verdict, job, evidence)


def _by_refinement(verdict: Verdict, job: Job, evidence: Mapping[int, Evidence]) -> Verdict:
    refinement = TRAITS[verdict.cause].refinement
    if refinement is Refinement.LAST_WORDS:
        return _with_last_words(verdict, evidence)
    if refinement is Refinement.GPUS_AND_STACKS:
        judged = gpus.judge(verdict, job, evidence)
        judged = by_stacks(judged, job, evidence) if judged is verdict or judged.cause is Cause.STUCK else judged
        return _by_blocked_driver(judged, job, evidence)
    if refinement is Refinement.GPUS:
        judged = verdict if verdict.final else gpus.judge(verdict, job, evidence)
        return by_stacks(judged, job, evidence) if judged.cause is Cause.STUCK else judged
    if refinement is Refinement.UNHOOKED_WAITS:
        # Ranks that have run ahead to their end wait there for the collectives that they have queued.
        judged = gpus.judge(verdict, job, evidence) if any(state.queue.unfinished for state in job.states) else verdict
        if judged.cause is Cause.GPU_HANG:
            return judged
        return _by_blocked_driver(_by_unhooked_waits(verdict, job, evidence), job, evidence)
    return verdict


def _by_blocked_driver(verdict: Verdict, job: Job, evidence: Mapping[int, Evidence]) -> Verdict:
    """Finds the rank that hangs where all make or destroy a communicator. Only its call has gone on into the driver."""
    if verdict.culprits or any(state.queue.unfinished for state in job.states):
        return verdict
    traced = [rank for rank, found in evidence.items() if found.native]
    blocked = tuple(sorted(rank for rank in traced if stacks.calls_driver_from_network_library(evidence[rank])))
    if not 0 < len(blocked) < len(traced) or len(traced) < len(job.present):
        return verdict
    why = f"{verdict.why}; {Term.GPU_COLLECTIVES.text} has called {Term.GPU_DRIVER.text} there, which does not return"
    cause = Cause.EXIT_TIMEOUT if verdict.cause is Cause.EXIT_TIMEOUT else Cause.STUCK
    return Verdict(cause, blocked, why, (), verdict.final, verdict.status, advice=_CHECK_THE_DRIVER)


def _with_last_words(verdict: Verdict, evidence: Mapping[int, Evidence]) -> Verdict:
    for rank in verdict.culprits:
        words = evidence.get(rank, NO_EVIDENCE).last_words
        if words and words.gpu_fault:
            ending = f"; then {verdict.why}" if verdict.cause is Cause.CRASH else ""
            return verdict._replace(cause=Cause.GPU_ERROR, why=f"first error: {words.quote}{ending}")
        if words and words.quote and verdict.cause is Cause.CRASH:
            return verdict._replace(why=f"{verdict.why}, after: {words.quote}")
    return verdict


def by_stacks(verdict: Verdict, job: Job, evidence: Mapping[int, Evidence]) -> Verdict:
    """Finds the rank that still executes an op, clears those that only wait, and tells a wait for input."""
    if verdict.cause is Cause.UNKNOWN:
        in_step = [rank for rank in verdict.suspects if job.roles[rank] is Role.UNDECIDED]
        executing = tuple(rank for rank in in_step if stacks.executes_an_op(evidence.get(rank, NO_EVIDENCE)))
        if not executing:
            return verdict._replace(summary=SAME_TRANSFER) if _all_transfer(verdict, job, evidence) else verdict
        why = f"{verdict.why}; stacks show an op still running on {name_ranks(executing)}"
        verdict = verdict._replace(cause=Cause.STUCK, culprits=executing, suspects=(), why=why, summary="")
    if verdict.cause is not Cause.STUCK:
        return verdict
    waiting = _waiting_for_ranks(evidence)
    not_waiting = tuple(rank for rank in verdict.culprits if rank not in waiting)
    verdict = verdict._replace(culprits=not_waiting or verdict.culprits)
    for_input = {state.rank for state in job.states if state.work.doing is Doing.INPUT}
    if all(rank in for_input or stacks.waits_for_input(evidence.get(rank, NO_EVIDENCE)) for rank in verdict.culprits):
        return verdict._replace(cause=Cause.INPUT_STALL)
    return verdict


def _all_transfer(verdict: Verdict, job: Job, evidence: Mapping[int, Evidence]) -> bool:
    # A transfer begins only once all ranks have asked for it, so those that give native stacks are enough.
    traced = [found for found in evidence.values() if found.native]
    return len(verdict.suspects) == len(job.states) and bool(traced) and all(map(stacks.is_in_transfer, traced))


def _waiting_for_ranks(evidence: Mapping[int, Evidence]) -> set[int]:
    """Returns the ranks in a blocking call that no hook sees, and those without native stacks on the same line."""
    seen = {rank for rank, found in evidence.items() if stacks.waits_for_ranks(found)}
    places = {evidence[rank].main_frames for rank in seen} - {()}
    return seen | {rank for rank, found in evidence.items() if not found.native and found.main_frames in places}


def _by_unhooked_waits(verdict: Verdict, job: Job, evidence: Mapping[int, Evidence]) -> Verdict:
    """Clears the ranks that seem slow to exit, but only wait for the rest or for one that has left."""
    traced = [rank for rank in verdict.named if evidence.get(rank, NO_EVIDENCE).native]
    finalizing = [rank for rank in traced if stacks.is_finalizing(evidence[rank])]
    late = tuple(rank for rank in verdict.culprits or traced if rank not in finalizing)
    if finalizing and late:
        why = f"{verdict.why}; {ranks_do(finalizing, 'only waits', 'only wait')} in {Term.FINALIZE_CALL.text}"
        return verdict._replace(culprits=late, suspects=(), why=why)
    culprits = set(verdict.culprits)
    if not culprits or finalizing or not culprits <= _waiting_for_ranks(evidence):
        return verdict
    return blame_early_exit(job.having(Role.FINISHED), [state for state in job.states if state.rank in culprits])
