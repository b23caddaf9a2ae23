"""Clears a rank that has died of an error in a transfer. The network or another rank's call is at fault for that."""

from __future__ import annotations

import re
import signal
from collections import defaultdict
from collections.abc import Mapping

from hvdsafe.diagnosis import calls
from hvdsafe.diagnosis.roles import Job, Role
from hvdsafe.model.causes import Cause
from hvdsafe.model.evidence import NO_EVIDENCE, Evidence
from hvdsafe.model.signatures import Signature
from hvdsafe.model.state import Doing, RankState
from hvdsafe.model.verdict import Verdict, ranks_of
from hvdsafe.util.text import name_ranks, ranks_do, shorten

_LOG_PREFIX = re.compile(r"^(\[[^]]*\]:? ?)+")
_MATCH_THE_SIZES = "give that collective a tensor of the same size and type on all ranks"
_DEATHS = (Cause.CRASH, Cause.EXCEPTION)


def judge(verdict: Verdict, job: Job, evidence: Mapping[int, Evidence]) -> Verdict:
    if verdict.cause in _DEATHS and Signature.SIZE_MISMATCH.is_in(verdict.why):
        return _blame_other_size(verdict, job)
    if verdict.cause not in (*_DEATHS, Cause.STUCK, Cause.UNKNOWN, Cause.NETWORK):
        return verdict
    errors = _network_errors(job, evidence)
    # The backend's line is lost where the log cannot be read, but the calls still show why it has aborted the rank.
    by_calls = calls.decide(job) if _was_aborted(verdict, job) else None
    if by_calls is not None and by_calls.cause is Cause.NETWORK and not errors:
        why = f"{by_calls.why}; {ranks_do(verdict.culprits, 'was', 'were')} then aborted"
        return by_calls._replace(why=why, final=True)
    if not errors or not errors.keys() >= set(verdict.culprits):
        return verdict
    seen = f"{name_ranks(errors)} saw {shorten(errors[min(errors)], 240)}"
    lost = ranks_of(job.having(Role.LOST))
    if lost:
        return Verdict(Cause.UNREACHABLE, lost, f"{seen}; nothing is heard from {name_ranks(lost)}", final=True)
    if verdict.cause is Cause.NETWORK:
        return verdict._replace(why=f"{verdict.why}; {seen}")
    call = next((call for state in job.states for call in state.queue.unfinished if state.rank in errors), None)
    members = tuple(sorted(calls.members_of(job, call))) if call else ranks_of(job.states)
    why = f"{seen}; that was in {call.text}" if call else seen
    return Verdict(Cause.NETWORK, (), why, members, True, verdict.status, "A transfer between the ranks has failed.")


def _was_aborted(verdict: Verdict, job: Job) -> bool:
    statuses = {job.states[rank].process.status for rank in verdict.culprits}
    return verdict.cause is Cause.CRASH and statuses == {-signal.SIGABRT}


def _network_errors(job: Job, evidence: Mapping[int, Evidence]) -> dict[int, str]:
    """Returns them by the rank that saw each."""
    errors = {}
    for state in job.states:
        words = evidence.get(state.rank, NO_EVIDENCE).last_words
        # Where the ranks share one log, each monitor reads the lines of all.
        writer = Signature.RANK_OF_LINE.pattern.match(words.network_error) if words else None
        if Signature.NETWORK_ERROR.is_in(state.trouble.failure_text):
            errors[state.rank] = state.trouble.failure_text
        elif words and writer:
            errors.setdefault(int(writer[1]), _LOG_PREFIX.sub("", words.network_error))
        elif words and words.network_error and (state.dead or state.failed):
            errors[state.rank] = words.network_error
    return errors


def _blame_other_size(verdict: Verdict, job: Job) -> Verdict:
    by_call = defaultdict(list)
    for state in job.states:
        if _last_collective(state):
            by_call[_last_collective(state)].append(state.rank)
    names = sorted(by_call, key=lambda name: (-len(by_call[name]), name))
    aborted = f"{ranks_do(verdict.culprits, 'has', 'have')} failed on a message of another size"
    if len(names) < 2:
        return Verdict(Cause.MISMATCH, (), aborted, ranks_of(job.states), True, verdict.status)
    sides = [by_call[name] for name in names]
    told = [f"{ranks_do(side, 'has', 'have')} called {name}" for name, side in zip(names, sides)]
    blamed = calls.blame_minority(sides, told)
    return blamed._replace(why=f"{blamed.why}; {aborted}", final=True, status=verdict.status, advice=_MATCH_THE_SIZES)


def _last_collective(state: RankState) -> str:
    return state.work.name if state.work.doing is Doing.COLLECTIVE else state.trouble.failed_call
