"""A loop over batches that all ranks leave on the same step."""

from __future__ import annotations

import collections
import itertools
import numbers
import time
from collections.abc import Generator, Iterable, Iterator
from typing import Any, Callable, Generic, NamedTuple, TypeVar

from hvdsafe.errors import OptionError, PeerError, UsageError
from hvdsafe.model.state import Doing
from hvdsafe.options import deadline
from hvdsafe.record.layout import Activity
from hvdsafe.record.writer import recorder
from hvdsafe.util import threads, values
from hvdsafe.util.text import name_ranks, ranks_do, say
from hvdsafe.votes import channel, leftovers, voting
from hvdsafe.votes.channel import Channel, Lane
from hvdsafe.votes.stop_request import stop_request
from hvdsafe.votes.voting import ERROR, LEFT, OUT_OF_DATA, STOP, Agreement

T = TypeVar("T")
_END: Any = object()
_NEXT = Activity(Doing.INPUT, "next() of its batches")
NEXT_BATCH_VOTE = "iterate's vote"
_has_mentioned_unused_data = False


class Epoch(NamedTuple):
    """How a pass over the data ended. It is the same on every rank."""

    batches: dict[int, int]  # real batches used, by rank
    ran_out: tuple[int, ...]
    stopped_by: tuple[int, ...]


def iterate(
    batches: Iterable[T],
    *,
    until: str = "shortest",
    filler: Any = None,
    timeout: object = None,
    sync: Callable[[], object] | None = None,
    every: object = None,
    process_set: Any = None,
    multiple_of: int = 1,
) -> Iteration[T]:
    """Loops over this rank's batches so that all ranks leave the loop on the same step.

    With `until="longest"`, ranks that have run out get `filler` until all are done. With `sync` and `every` (a number
    of steps, or a duration as text), ranks vote only that often, and call `sync` after each vote and at the end.
    With `multiple_of`, an epoch has a multiple of that many batches, as the accumulation of gradients needs.
    Each `for` loop over the result is one epoch.
    """
    channel.refuse_tracing("iterate")
    try:
        until = values.choice(until, ("shortest", "longest"))
    except ValueError as error:
        raise OptionError(f"Bad value {until!r} for until: {error}") from None
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise OptionError(f"batches must be iterable, and {type(batches).__name__} is not.")
    deadline(timeout)
    if not isinstance(multiple_of, numbers.Integral) or multiple_of < 1:
        raise OptionError(f"Bad value {multiple_of!r} for multiple_of: give the batches of one update, from 1 up.")
    period = _Period.parse(sync, every)
    if period and multiple_of > 1:
        raise OptionError("multiple_of is for ranks that take every step together, so it cannot be used with sync.")
    return Iteration(batches, until, filler, timeout, period, process_set, int(multiple_of))


class _Period(NamedTuple):
    sync: Callable[[], object]
    steps: float
    seconds: float

    @classmethod
    def parse(cls, sync: Callable[[], object] | None, every: object) -> _Period | None:
        if sync is None and every is None:
            return None
        if not callable(sync) or every is None:
            raise OptionError('sync and every go together, as in sync=average_weights, every=10 or every="100s".')
        if isinstance(every, numbers.Integral) and int(every) > 0:
            return cls(sync, int(every), values.OFF)
        if isinstance(every, numbers.Real) or str(every).strip().isdigit():
            raise OptionError(f'Bad value {every!r} for every: give steps as an integer above 0, or time as in "100s".')
        return cls(sync, values.OFF, deadline(every))


class Iteration(Generic[T]):
    def __init__(
        self,
        batches: Iterable[T],
        until: str,
        filler: Any,
        timeout: object,
        period: _Period | None,
        process_set: Any,
        multiple_of: int,
    ) -> None:
        self._multiple_of = multiple_of
        self._batches, self.until, self._filler = batches, until, filler
        self._timeout, self._period, self._process_set = timeout, period, process_set
        self.is_filler = False
        self._wants_stop = False
        self._epoch: Epoch | None = None
        self._lane: Lane | None = None
        self._stepwise: Generator[T, None, None] | None = None

    def __del__(self, forget: Callable[[], None] = leftovers.forget_abandoned) -> None:
        vars(self).pop("_batches", None)
        forget()

    @property
    def epoch(self) -> Epoch | None:
        """The last finished pass; None before the first."""
        if self._lane is not None:
            self._lane.await_deferred()
        return self._epoch

    def stop(self) -> None:
        """Makes all ranks leave the loop at the next vote."""
        self._wants_stop = True

    def weight(self, examples: int = 1) -> float:
        """Returns the factor for this step's mean loss that makes Horovod's average the mean over all real examples.

        It is 0 for a filler. All ranks must call it, on the same steps.
        """
        current = channel.require("weight")
        if self._period is not None:
            raise UsageError("weight needs all ranks on the same step, so it cannot be used with sync and every.")
        lane, examples = current.lane(self._process_set), 0 if self.is_filler else int(examples)
        voting.cast(current, lane, "weight", 0, self._timeout)
        total = sum(voting.gather(lane, "weight", examples))
        return examples * len(lane.members) / total if total else 0.0

    def __iter__(self) -> Iterator[T]:
        # Only the loop holds this generator, so `break` closes it at once.
        return self._run_epoch(channel.require("iterate"))

    def __next__(self) -> T:
        self._stepwise = self._stepwise or self._run_epoch(channel.require("iterate"))
        return next(self._stepwise)

    def close(self) -> None:
        """Does what `break` does, for those who call next() themselves."""
        if self._stepwise is not None:
            self._stepwise.close()
        self._stepwise = None

    def _run_epoch(self, current: Channel) -> Generator[T, None, None]:
        lane = self._lane = current.lane(self._process_set)
        source, period = _Source(self._batches, current.is_end_of_data), self._period
        self._wants_stop = False
        used, voted_after, voted_at = 0, 0, time.monotonic()
        if period:
            recorder.note_facts(may_step_alone=True)
        for step in itertools.count():
            may_end = step % self._multiple_of == 0
            # Without fillers, an update may begin only if all of its batches are there.
            needed = self._multiple_of if may_end and self.until == "shortest" else 1
            batch = _END if may_end and self._is_to_stop() else source.fetch(needed)
            self.is_filler = source.is_over
            flags = ERROR if source.error else OUT_OF_DATA if self.is_filler else 0
            flags |= STOP if may_end and self._is_to_stop() else 0
            if (
                flags
                or not period
                or used - voted_after >= period.steps
                or time.monotonic() - voted_at >= period.seconds
            ):
                tally = voting.cast(current, lane, NEXT_BATCH_VOTE, flags, self._timeout)
                agreed = voting.agreement(tally, lane.members)
                goes_on_with_fillers = self.until == "longest" and (agreed.any_data or not may_end)
                is_over = bool(agreed.errors or agreed.stops or (agreed.out_of_data and not goes_on_with_fillers))
                if is_over:
                    source.put_back(batch)
                    self._sum_up(current, lane, agreed, used)
                    _raise_errors(source, agreed)
                *_, has_left_the_loop = tally
                if period and not has_left_the_loop:  # such a rank takes no part in an average
                    period.sync()
                if is_over:
                    return
                voted_after, voted_at = used, time.monotonic()
            if not (period and self.is_filler):
                used += 0 if self.is_filler else 1
                try:
                    yield self._filler if self.is_filler else batch
                except GeneratorExit:
                    source.put_back(_END)
                    self._leave(current, lane, used)
                    raise

    def _is_to_stop(self) -> bool:
        return stop_request.read() or self._wants_stop

    def _leave(self, current: Channel, lane: Lane, used: int) -> None:
        """Votes without waiting. The loop may have ended by an exception, which must not wait for the other ranks."""
        earlier = lane.deferred

        def vote() -> None:
            while earlier is not None and not threads.finishes(earlier, 1.0):
                pass
            flags = STOP | LEFT | (OUT_OF_DATA if was_filler else 0)
            tally = voting.cast(current, lane, NEXT_BATCH_VOTE, flags, self._timeout, in_turn=False)
            self._sum_up(current, lane, voting.agreement(tally, lane.members), used)

        was_filler = self.is_filler
        if channel.is_in_use(current):
            lane.deferred = threads.start("vote", vote)

    def _sum_up(self, current: Channel, lane: Lane, agreed: Agreement, used: int) -> None:
        global _has_mentioned_unused_data
        if self._period:
            recorder.note_facts(may_step_alone=False)
        counts = voting.gather(lane, NEXT_BATCH_VOTE, used)
        self._epoch = Epoch(dict(zip(lane.members, counts)), agreed.out_of_data, agreed.stops)
        leaves_data = agreed.out_of_data and agreed.any_data and not agreed.stops and not agreed.errors
        if leaves_data and current.world.rank == lane.members[0] and not _has_mentioned_unused_data:
            _has_mentioned_unused_data = True
            rest = name_ranks(set(lane.members) - set(agreed.out_of_data))
            say(
                f"{name_ranks(agreed.out_of_data)} ran out of data after {min(counts)} batches, so the rest on {rest} "
                'goes unused. iterate(..., until="longest") uses everything.'
            )


class _Source:
    """This rank's batches. An exception is kept for after the vote."""

    def __init__(self, batches: Iterable[Any], is_end_of_data: Callable[[Exception], bool]) -> None:
        self._batches, self._is_end_of_data = batches, is_end_of_data
        self._iterator: Iterator[Any] | None = None
        self._ahead: collections.deque[Any] = collections.deque()
        self.is_over = False
        self.error: list[Exception] = []

    def fetch(self, needed: int) -> Any:
        """Returns the next batch, if it and those after it are as many as `needed`."""
        if self.is_over:
            return _END
        slot = recorder.thread.slot
        outer = slot.enter(_NEXT)
        try:
            if self._iterator is None:
                self._iterator = iter(self._batches)
                self._ahead.extend(leftovers.take(self._iterator))
            while len(self._ahead) < needed:
                self._ahead.append(next(self._iterator))
            return self._ahead.popleft()
        except Exception as error:  # noqa: BLE001 - raised again once the other ranks know
            self.is_over = True
            if not isinstance(error, StopIteration) and not self._is_end_of_data(error):
                self.error.append(error)
            return _END
        finally:
            slot.finish(outer)

    def put_back(self, batch: Any) -> None:
        """Keeps the unused batches for the next loop, if that will go on where this one has ended."""
        unused = [*(() if batch is _END else [batch]), *self._ahead]
        if unused and leftovers.only_goes_forward(self._batches, self._iterator):
            leftovers.keep(self._iterator, unused)
        self._iterator = None
        leftovers.forget_abandoned()


def _raise_errors(source: _Source, agreed: Agreement) -> None:
    if source.error:
        raise source.error.pop()
    if agreed.errors:
        raise PeerError(f"{ranks_do(agreed.errors, 'has', 'have')} failed to get the next batch.", agreed.errors)
