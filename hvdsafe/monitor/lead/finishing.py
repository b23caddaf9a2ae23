"""Delays the end of a failed job for as long as some rank is seen to save. Each monitor keeps its rank's limit."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from hvdsafe.model.evidence import Unfinished
from hvdsafe.model.messages import AskUnfinished, Hold
from hvdsafe.model.stages import Pacer, Steps
from hvdsafe.model.state import Phase
from hvdsafe.monitor.lead.inquiry import Inquiry
from hvdsafe.monitor.lead.output import Output
from hvdsafe.util.text import duration, name_ranks, pack_ranks

_PAUSE = 0.2
_ANSWER_LIMIT = 2.0
_SILENT_ROUNDS = 3  # a host that writes heavily may miss a round
_WORTH_A_WORD = 2.0  # a shorter wait is not mentioned


def await_work(culprits: Collection[int], inquiry: Inquiry, output: Output, pacer: Pacer) -> Steps[None]:
    # A culprit that has only missed a deadline has had its time.
    job, began_at, has_told = inquiry.job(), pacer.now(), False
    overdue = {
        state.rank
        for state in job.states
        if state.rank in culprits and not (state.failed or state.finished or state.phase is Phase.EXITING)
    }
    found: dict[int, Unfinished] = {}
    silences: dict[int, int] = {}
    while True:
        inquiry.tell(Hold(_PAUSE + _ANSWER_LIMIT))
        ranks = set(inquiry.reachable()) - overdue
        answers = (yield from inquiry.ask(AskUnfinished(pack_ranks(overdue)), ranks, _ANSWER_LIMIT)).answers
        silences = {rank: silences.get(rank, 0) + 1 for rank in ranks - answers.keys()}
        found = {rank: work for rank, work in found.items() if 0 < silences.get(rank, 0) < _SILENT_ROUNDS}
        found.update({rank: answer.unfinished for rank, answer in answers.items() if answer.unfinished})
        awaited = {rank: work for rank, work in found.items() if not work.given_up}
        if not awaited:
            break
        named = {rank: work for rank, work in awaited.items() if work.what}
        if named and not has_told and pacer.now() - began_at >= _WORTH_A_WORD:
            has_told, limit = True, duration(job.limits.exit_timeout)
            limits = f"That may take up to exit_timeout ({limit}), or the timeout of a section in which it writes"
            yield from pacer.result_of(output.say(f"letting {_in_words(named, 'finish first')}. {limits}."))
        yield from pacer.pause(_PAUSE)
    if found:
        reason = found[min(found)].given_up
        yield from pacer.result_of(output.say(f"ending {_in_words(found, 'with work unfinished')}, but {reason}."))


def _in_words(found: Mapping[int, Unfinished], how: str) -> str:
    first = min(found)
    return f"{name_ranks(found)} {how}: {f'on rank {first}, ' if len(found) > 1 else ''}{found[first].what}"
