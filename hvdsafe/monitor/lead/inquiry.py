"""Collects evidence from the monitors, and chooses which ranks give the costly kinds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hvdsafe.diagnosis import end_order
from hvdsafe.diagnosis.roles import Role
from hvdsafe.link.rounds import HURRIED, Rounds
from hvdsafe.model.causes import Traits
from hvdsafe.model.evidence import NO_EVIDENCE, Evidence
from hvdsafe.model.messages import Collect, Depth, End, WrapUp
from hvdsafe.model.stages import Steps
from hvdsafe.monitor.collect import collectors
from hvdsafe.util.text import pack_ranks

_SUSPECTS_IN_DEPTH = 8
_GROUPS_IN_DEPTH = 8
_TRAVEL = 0.3  # for a question and its answers, beyond the work
_GLANCE_PATIENCE = 0.4
_STEP_COUNT_LIMIT = 0.8
_RECORD_LIMIT = 2.0


class Inquiry(Rounds):
    def order_to_end(self, status: int, is_abort: bool, culprits: tuple[int, ...]) -> End:
        """Returns the order that ends the job as it stands now."""
        job = self.job()
        root_causes = pack_ranks(end_order.root_causes(job, culprits))
        return End(status, is_abort, root_causes, misses_ranks=bool(job.having(Role.LOST)))

    def wrap_up(self, order: WrapUp) -> Steps[None]:
        yield from self.ask(order, self.reachable(), order.seconds + 2.0)
        yield from self.poll(is_hurried=True)  # a culprit may have gone on to its exit

    def glance(self) -> Steps[dict[int, Evidence]]:
        """Collects the Python stacks that the ranks give by themselves. That disturbs none of them."""
        return (yield from self._add({}, Collect(Depth.GLANCE, _GLANCE_PATIENCE), self.reachable()))

    def look_closer(self, evidence: Mapping[int, Evidence], named: Sequence[int]) -> Steps[dict[int, Evidence]]:
        """Adds what some ranks and their children wait for, again without disturbing them."""
        ranks = sorted(set(named).intersection(self.reachable()))[:_SUSPECTS_IN_DEPTH]
        return (yield from self._add(evidence, Collect(Depth.CLOSER_LOOK, _GLANCE_PATIENCE, pack_ranks(ranks)), ranks))

    def collect_from_all(self, traits: Traits, patience: float = 0.4) -> Steps[dict[int, Evidence]]:
        patience = HURRIED / 2 if traits.is_hurried else patience
        request = Collect(Depth.ALL_RANKS, patience, None, traits.probes_gpus, traits.takes_native_stacks)
        limit = 2 * HURRIED if traits.is_hurried else collectors.time_limit(request) + _TRAVEL
        answers = yield from self.ask(request, self.reachable(), limit)
        return dict(answers.answers)

    def collect_in_depth(
        self, evidence: Mapping[int, Evidence], suspects: Sequence[int], traits: Traits
    ) -> Steps[dict[int, Evidence]]:
        """Adds the costly evidence, from some suspects and from one rank of each group with the same Python stacks."""
        reachable = set(self.reachable())
        chosen = [rank for rank in suspects if rank in reachable][:_SUSPECTS_IN_DEPTH]
        first_of_group: dict[object, int] = {}
        for rank in sorted(reachable.intersection(evidence).difference(chosen)):
            first_of_group.setdefault(tuple(thread.frames for thread in evidence[rank].python), rank)
        ranks = [*chosen, *list(first_of_group.values())[:_GROUPS_IN_DEPTH]]
        patience = HURRIED if traits.is_hurried else 0.6
        request = Collect(Depth.SUSPECTS, patience, pack_ranks(ranks), takes_native_stacks=traits.takes_native_stacks)
        return (yield from self._add(evidence, request, ranks))

    def collect_step_counts(self, evidence: Mapping[int, Evidence], named: Sequence[int]) -> Steps[dict[int, Evidence]]:
        """Adds the count from the first rank that the report names, and from another in case that one cannot answer."""
        states, reachable = self.job().states, set(self.reachable())
        if not named or states[named[0]].pace.position or any(state.dead for state in states):
            return dict(evidence)
        able = [state.rank for state in states if state.rank in reachable and not (state.stopped or state.finished)]
        ranks = [rank for rank in able if rank == named[0]] + [rank for rank in able if rank not in named][:1]
        return (yield from self._add(evidence, Collect(Depth.STEP_COUNT, _STEP_COUNT_LIMIT, pack_ranks(ranks)), ranks))

    def keep_backend_records(self, evidence: Mapping[int, Evidence], traits: Traits) -> Steps[dict[int, Evidence]]:
        ranks = self.reachable()
        request = Collect(Depth.BACKEND_RECORD, HURRIED if traits.is_hurried else _RECORD_LIMIT)
        return (yield from self._add(evidence, request, ranks))

    def collect_main_threads(
        self, evidence: Mapping[int, Evidence], named: Sequence[int]
    ) -> Steps[dict[int, Evidence]]:
        """Adds the main thread from ranks whose stacks lack the main thread."""
        partial = [rank for rank in named if rank in evidence and evidence[rank].python]
        ranks = [rank for rank in partial if not evidence[rank].main_frames][:_SUSPECTS_IN_DEPTH]
        if not ranks:
            return dict(evidence)
        return (yield from self._add(evidence, Collect(Depth.MAIN_THREAD, 0.0, pack_ranks(ranks)), ranks))

    def collect_kernels(
        self, evidence: Mapping[int, Evidence], ranks: Sequence[int], has_faulted: bool, seconds: float
    ) -> Steps[dict[int, Evidence]]:
        depth = Depth.FAULTED_KERNELS if has_faulted else Depth.RUNNING_KERNELS
        reachable = sorted(set(ranks).intersection(self.reachable()))
        return (yield from self._add(evidence, Collect(depth, seconds, pack_ranks(reachable)), reachable))

    def keep_dumps(
        self, evidence: Mapping[int, Evidence], ranks: Sequence[int], seconds: float
    ) -> Steps[dict[int, Evidence]]:
        kept = sorted(set(ranks).intersection(self.reachable()))[:_SUSPECTS_IN_DEPTH]
        return (yield from self._add(evidence, Collect(Depth.DUMP_FILE, seconds, pack_ranks(kept)), kept))

    def _add(self, evidence: Mapping[int, Evidence], request: Collect, ranks: list[int]) -> Steps[dict[int, Evidence]]:
        answers = yield from self.ask(request, ranks, collectors.time_limit(request) + _TRAVEL)
        more = {rank: evidence.get(rank, NO_EVIDENCE).with_additions(new) for rank, new in answers.answers.items()}
        return {**evidence, **more}
