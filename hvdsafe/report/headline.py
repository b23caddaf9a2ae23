"""The report's first lines: what happened, who, why, where, what the others do, and what to do next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from hvdsafe.diagnosis.gpus import most_troubled
from hvdsafe.diagnosis.roles import Job, Role, describe
from hvdsafe.model.causes import TRAITS, Cause
from hvdsafe.model.evidence import NO_EVIDENCE, Evidence
from hvdsafe.model.state import Doing, RankState
from hvdsafe.model.verdict import Verdict, ranks_of
from hvdsafe.report import place, sides
from hvdsafe.report.advice import advice, name_hosts
from hvdsafe.util.text import duration, name_ranks, ranks_do, shorten

_NAMES_TOLD = 2


def summary(verdict: Verdict) -> str:
    traits = TRAITS[verdict.cause]
    if not verdict.culprits:
        return verdict.summary or traits.without_culprit
    sentence = ranks_do(verdict.culprits, traits.one_did, traits.several_did or traits.one_did)
    return f"{sentence[0].upper()}{sentence[1:]}."


def lines(verdict: Verdict, job: Job, evidence: Mapping[int, Evidence]) -> dict[str, str]:
    traits = TRAITS[verdict.cause]
    named = set(verdict.named)
    blamed = [state for state in job.states if state.rank in named]
    found = evidence.get(blamed[0].rank, NO_EVIDENCE) if blamed else NO_EVIDENCE
    why = verdict.why
    lag = job.lags.get(blamed[0].rank) if verdict.culprits else None
    if lag is not None and lag.shortfall and traits.quotes_thread_error:
        why += f"; rank {blamed[0].rank} {lag.shortfall}"
    error = next((state.trouble.thread_error for state in blamed if state.trouble.thread_error), "")
    if error and traits.quotes_thread_error:
        why += f"; earlier, {error}"
    # A compiled step has the name of its function, and not those of its tensors.
    is_compiled = any(state.work.doing is Doing.CALL and state.work.collective for state in job.states)
    owed = job.owed(blamed[0]) if verdict.culprits and is_compiled else None
    if owed and owed not in why:
        why += f"; rank {blamed[0].rank} has not submitted {_first_names(owed)}"
    shortfall = sides.shortfall(job) if verdict.cause is Cause.MISMATCH else None
    if shortfall is not None:
        why += f"; {shortfall.text}"
    caught = next((state for state in blamed if state.trouble.last_error and not state.failed), None)
    if caught is not None:
        why += f"; the last error on rank {caught.rank} was {shorten(caught.trouble.last_error, 240)}"
    return {
        "summary": summary(verdict),
        "who": ("" if verdict.culprits else traits.who_without_culprit) + _who(blamed, len(job.states), found),
        "why": why,
        "where": where(verdict, job, evidence),
        "others": _others(job, named),
        "next": advice(verdict, blamed, evidence, shortfall.ranks if shortfall else ()),
    }


def where(verdict: Verdict, job: Job, evidence: Mapping[int, Evidence]) -> str:
    """Returns the place of the first rank that is named, or of each side of a mismatch."""
    if verdict.cause is Cause.MISMATCH:
        return sides.where(job, evidence, set(verdict.culprits))
    named = verdict.named
    first = job.states[min(named)] if named else None
    return place.where(first, evidence) if first and first.pid else ""


def _first_names(tensors: str) -> str:
    names = tensors.split(", ")
    return shorten(", ".join(names[:_NAMES_TOLD]), 240) + (" and others" if names[_NAMES_TOLD:] else "")


def _who(blamed: list[RankState], size: int, found: Evidence) -> str:
    if not blamed:
        return "none"
    parts = [f"{name_ranks(ranks_of(blamed))} of {size}"]
    hosts = name_hosts(blamed)
    if hosts:
        parts.append(f"host {hosts}")
    if len(blamed) == 1 and blamed[0].pid:
        parts.append(f"pid {blamed[0].pid}")
        troubled, gpu = most_troubled(found.contexts), found.gpu
        if gpu and gpu.index is not None and not gpu.one_of and (troubled is None or troubled.pci in ("", gpu.pci)):
            parts.append(f"GPU {gpu.index} ({gpu.pci})")
        elif troubled:
            parts.append(f"CUDA device {troubled.device}" if troubled.device >= 0 else "CUDA")
    return ", ".join(parts)


def _others(job: Job, named: set[int]) -> str:
    groups: dict[tuple[Role, bool, str], list[RankState]] = defaultdict(list)
    for state in job.states:
        if state.rank in named:
            continue
        role = job.roles[state.rank]
        if role in (Role.LOST, Role.FINISHED):
            groups[role, False, ""].append(state)
        elif state.failed and state.work.doing is Doing.PYTHON:
            groups[role, True, ""].append(state)
        else:
            groups[role, False, describe(state)].append(state)
    told = []
    largest = sorted(groups.items(), key=lambda item: (-len(item[1]), item[1][0].rank))[:3]
    for (role, has_failed, call), states in largest:
        ranks = ranks_of(states)
        if role is Role.LOST:
            told.append(ranks_do(ranks, "is out of reach", "are out of reach"))
        elif role is Role.FINISHED:
            told.append(ranks_do(ranks, "has ended or is ending", "have ended or are ending"))
        elif has_failed:
            told.append(f"{name_ranks(ranks)} then failed with {shorten(states[0].trouble.failure_text, 80)}")
        elif role is Role.WAITING:
            waited = duration(job.now - max(state.work.since - state.work.since_lag for state in states))
            told.append(f"{ranks_do(ranks, 'has', 'have')} waited {waited} in {call}")
        else:
            told.append(f"{ranks_do(ranks, 'is', 'are')} in {call}")
    return "; ".join(told)
