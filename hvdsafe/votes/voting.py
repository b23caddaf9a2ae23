"""Timed barriers and votes."""

from __future__ import annotations

import functools
import hashlib
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from hvdsafe.errors import MismatchError
from hvdsafe.model.state import Doing
from hvdsafe.options import deadline
from hvdsafe.record import layout
from hvdsafe.record.layout import Activity
from hvdsafe.record.writer import recorder
from hvdsafe.util.text import duration
from hvdsafe.votes import channel
from hvdsafe.votes.channel import Channel, Lane, Tally
from hvdsafe.votes.stop_request import stop_request

OUT_OF_DATA, ERROR, STOP, LEFT = 1, 2, 4, 8


class Agreement(NamedTuple):
    """The outcome of a vote, the same on every rank. It is true if all have data and none reports an error or stops."""

    out_of_data: tuple[int, ...] = ()
    errors: tuple[int, ...] = ()
    stops: tuple[int, ...] = ()
    any_data: bool = True

    def __bool__(self) -> bool:
        return not (self.out_of_data or self.errors or self.stops)


_ALL_GO_ON = Agreement()


def barrier(name: str | None = None, *, timeout: object = None, process_set: Any = None) -> None:
    """Returns once all ranks have arrived. If they have not within `timeout`, the job ends with a report."""
    current = channel.require("barrier")
    cast(current, current.lane(process_set), "barrier" if name is None else f'barrier "{name}"', 0, timeout)


def agree(
    have_data: bool, *, error: bool = False, stop: bool = False, timeout: object = None, process_set: Any = None
) -> Agreement:
    """Casts one timed vote on whether to go on. Every rank gets the same answer."""
    current = channel.require("agree")
    lane = current.lane(process_set)
    stops = stop_request.read() or stop
    flags = (0 if have_data else OUT_OF_DATA) | (ERROR if error else 0) | (STOP if stops else 0)
    return agreement(cast(current, lane, "agree", flags, timeout), lane.members)


def agreement(tally: Tally, members: Sequence[int]) -> Agreement:
    if tally == channel.NO_FLAGS:
        return _ALL_GO_ON
    out_of_data, errors, stops, _ = (_ranks(bits, members) for bits in tally)
    return Agreement(out_of_data, errors, stops, any_data=len(out_of_data) < len(members))


def _ranks(bits: int, members: Sequence[int]) -> tuple[int, ...]:
    return tuple(rank for rank, bit in zip(members, reversed(f"{bits:b}")) if bit == "1")


@functools.lru_cache(maxsize=256)
def _prepare(name: str, seconds: float, among: int) -> tuple[Activity, int]:
    name_hash = hashlib.blake2b(name.encode(errors="backslashreplace"), digest_size=7).digest()
    return Activity(Doing.VOTE, name, layout.COLLECTIVE, seconds, among), int.from_bytes(name_hash, "little")


def cast(current: Channel, lane: Lane, name: str, flags: int, timeout: object, in_turn: bool = True) -> Tally:
    """Casts one vote and waits for the others. A deferred vote is not `in_turn`: the next one waits for it."""
    seconds = math.inf if timeout is None else deadline(timeout)
    activity, name_hash = _prepare(name, seconds, lane.among)
    slot = recorder.thread.slot
    if not lane.among:
        slot.words[layout.VOTES_BEGUN] += 1
    alarm = _own_alarm(current, name, seconds) if seconds < math.inf and not current.is_monitored() else None
    outer = slot.enter(activity)
    try:
        if in_turn and lane.deferred is not None:
            lane.await_deferred()
        with lane.lock:
            tally = lane.transport().tally(name_hash, flags)
        if tally is None:
            problem = f"Rank {current.world.rank} is in {name}, and another rank is in a different barrier or vote."
            current.on_mismatch(problem)
            raise MismatchError(f"{problem} All ranks must make the same calls in the same order.")
    except BaseException:
        slot.fail(outer)
        raise
    finally:
        if alarm is not None:
            alarm.cancel()
    slot.finish(outer)
    return tally


def gather(lane: Lane, name: str, number: int) -> list[int]:
    """Gathers a value from all. Call it only right after a vote, which has shown that all members are here."""
    slot = recorder.thread.slot
    outer = slot.enter(_prepare(name, math.inf, lane.among)[0])
    try:
        with lane.lock:
            return lane.transport().gather(number)
    finally:
        slot.enter(outer)


def _own_alarm(current: Channel, name: str, seconds: float) -> threading.Timer:
    alarm = threading.Timer(seconds, current.on_missed_deadline, [f"{name} passed its deadline of {duration(seconds)}"])
    alarm.daemon = True
    alarm.start()
    return alarm
