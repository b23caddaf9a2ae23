"""Samples a rank for as long as it makes no progress, and has each sample judged."""

from __future__ import annotations

import collections
import json
import threading
import time
from typing import Callable, NamedTuple

from hvdsafe.diagnosis.liveness import LivenessTracker
from hvdsafe.diagnosis.waiting import Finding, StallJudge
from hvdsafe.model.samples import Examination, Kind, Sample
from hvdsafe.model.state import NEVER, Waiting
from hvdsafe.monitor.watch.sampler import Sampler, SamplerInputs, Stall
from hvdsafe.util import codec, debug

_SHORTEST_PAUSE = 0.3  # CPU time is counted in ticks of 10 ms
_CPU_SHARE = 0.06  # of a core; with very many threads, samples become rarer

# Gathers evidence for as long as its argument says that the evidence so far shows a blocked rank.
Examine = Callable[[Callable[[Examination], bool]], Examination]


class LastSample(NamedTuple):
    """What the last sample of this stall has shown."""

    spins: bool = False
    awaited: frozenset[int] = frozenset()
    children: frozenset[int] = frozenset()  # that training waits for, or may
    awaits_remote: bool = False


class StallWatch:
    """`run` needs a thread of its own, which sleeps while the rank keeps its pace."""

    def __init__(self, sources: SamplerInputs, clock: Callable[[], float]) -> None:
        self.current = LastSample()
        self.examined_at = NEVER
        self._sources, self._clock = sources, clock
        self._stall: Stall | None = None
        self._hurried: float | None = None  # the beginning of the stall in which a short deadline has passed
        self._order: tuple[Examine, Callable[[], None]] | None = None
        self._findings: collections.deque[tuple[float, Finding]] = collections.deque()
        self._examinations: collections.deque[tuple[float, Finding | None]] = collections.deque()
        self._news = threading.Event()

    def note_stall(self, stall: Stall | None) -> None:
        before, self._stall = self._stall, stall
        if (before and before.since) != (stall and stall.since):
            self._news.set()

    def hurry(self) -> None:
        self._hurried = self._stall.since if self._stall else None
        self._news.set()

    def order_examination(self, examine: Examine, when_done: Callable[[], None]) -> None:
        if self._order is None:
            self._order = (examine, when_done)
            self._news.set()

    def pass_findings_to(self, tracker: LivenessTracker, counts_work: bool) -> None:
        while self._findings:
            at, finding = self._findings.popleft()
            if counts_work:
                tracker.note_work(at, finding)
        while self._examinations:
            tracker.note_examination(*self._examinations.popleft())

    def run(self) -> None:
        while True:
            self._news.wait()
            self._news.clear()
            stall = self._stall
            while stall is not None:
                self._follow(stall)
                stall = self._stall
            self._examine(StallJudge())

    def _follow(self, first: Stall) -> None:
        sampler, judge = Sampler(self._sources, first, self._clock), StallJudge()
        stall: Stall | None = first
        while stall is not None and stall.since == first.since:
            was_traced = self._examine(judge)
            began = time.thread_time()
            is_near_a_limit = self._clock() >= stall.may_ask_from or self._hurried == stall.since
            self._judge(judge, sampler.take(stall, is_near_a_limit, was_traced))
            pause = min(max((self._clock() - stall.since) / 4, _SHORTEST_PAUSE), stall.longest_pause)
            self._news.wait(max(pause, (time.thread_time() - began) / _CPU_SHARE))
            self._news.clear()
            stall = self._stall
        self.current = LastSample()

    def _judge(self, judge: StallJudge, sample: Sample) -> None:
        if debug.is_on():
            debug.log(f"sample {json.dumps(codec.encode(sample), separators=(',', ':'))}")
        for at, finding in judge.judge(self._clock(), sample):
            _log(finding)
            if finding.waiting is not Waiting.BLOCKED:
                self._findings.append((at, finding))
        wanted = judge.awaited.union(sample.awaited.possible)
        children = [found for found in sample.workers if found.kind is Kind.CHILD]
        awaited_children = frozenset(found.id for found in children if wanted.intersection((found.id, *found.family)))
        self.current = LastSample(judge.spins, judge.awaited, awaited_children, sample.awaits_remote)

    def _examine(self, judge: StallJudge) -> bool:
        """Carries out the order to examine the rank, if there is one. Returns whether that has touched the rank."""
        if self._order is None:
            return False
        (examine, when_done), finding = self._order, None
        if judge.spins:
            debug.log("examining the threads that use the CPU")
            examination = examine(lambda so_far: judge.judge_spin(so_far).waiting is Waiting.BLOCKED)
            finding = judge.judge_spin(examination)
            _log(finding)
        self.examined_at = self._clock()
        self._examinations.append((self.examined_at, finding))
        self._order = None
        when_done()
        return finding is not None


def _log(finding: Finding) -> None:
    debug.log(f"no progress; {finding.waiting.value}" + (f": {finding.reason}" if finding.reason else ""))
