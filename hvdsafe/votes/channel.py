"""What votes travel on, and the order in which one rank casts them."""

from __future__ import annotations

import abc
import functools
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Callable, Tuple

from hvdsafe.errors import UsageError
from hvdsafe.record.writer import recorder
from hvdsafe.util import threads
from hvdsafe.util.text import pack_ranks

FLAGS = 4
# For each flag, a bit for each member that raised it. None if the members came with different names.
Tally = Tuple[int, ...]
NO_FLAGS = (0,) * FLAGS


class Transport(abc.ABC):
    @abc.abstractmethod
    def tally(self, name_hash: int, flags: int) -> Tally | None: ...

    @abc.abstractmethod
    def gather(self, number: int) -> list[int]: ...


class World(abc.ABC):
    """All ranks, as a backend reaches them."""

    rank: int
    size: int

    @abc.abstractmethod
    def exchange(self, item: Any) -> list[Any]:
        """Returns every rank's item, in order. JSON must be able to hold it."""

    @abc.abstractmethod
    def open_transport(self, process_set: Any, in_background: bool) -> Transport:
        """Opens one for the members of `process_set` (None for all ranks), on the training thread or on the others."""

    @abc.abstractmethod
    def close(self) -> None:
        """No vote is under way when this is called."""

    def as_process_set(self, given: Any) -> Any:
        """Returns what the user gave as `process_set`, with a `process_set_id` that is 0 for all ranks, and with
        `ranks`.
        """
        return given


def _refuse_closed() -> Transport:
    raise UsageError("This loop began before hvdsafe.shutdown(), so its ranks can no longer vote.")


class Lane:
    """A sequence of votes that all members cast in the same order."""

    def __init__(self, open_transport: Callable[[], Transport], members: Sequence[int], is_everyone: bool) -> None:
        self._open_transport = open_transport
        self._transport: Transport | None = None
        self.members = members
        self.among = 0 if is_everyone else recorder.note_members(pack_ranks(members))
        self.lock = threading.RLock()
        self.deferred: Future[Any] | None = None  # a vote that its caller could not wait for

    def transport(self) -> Transport:
        if self._transport is None:
            self._transport = self._open_transport()
        return self._transport

    def close(self) -> None:
        self._transport, self._open_transport = None, _refuse_closed

    def await_deferred(self) -> None:
        while self.deferred is not None and not threads.finishes(self.deferred, 1.0):
            pass  # the monitor owns this wait's deadline
        self.deferred = None


@dataclass
class Channel:
    world: World
    is_monitored: Callable[[], bool]  # a monitor enforces deadlines and ends the job
    on_missed_deadline: Callable[[str], None]  # stands in for the monitor where there is none
    on_mismatch: Callable[[str], None]
    is_end_of_data: Callable[[Exception], bool]  # a framework's way to say StopIteration
    _main_thread: int = field(default_factory=threading.get_ident)
    _lanes: dict[tuple[object, bool], Lane] = field(default_factory=dict)

    def lane(self, process_set: Any = None) -> Lane:
        """Other threads have a lane apart, since their votes interleave differently on each rank."""
        in_background = threading.get_ident() != self._main_thread
        process_set = None if process_set is None else self.world.as_process_set(process_set)
        members = None if process_set is None else self._members(process_set)
        key = (None if members is None else (process_set.process_set_id, members), in_background)
        if key not in self._lanes:
            opener = functools.partial(self.world.open_transport, process_set if members else None, in_background)
            self._lanes.setdefault(key, Lane(opener, members or range(self.world.size), is_everyone=not members))
        return self._lanes[key]

    def _members(self, process_set: Any) -> tuple[int, ...] | None:
        if getattr(process_set, "process_set_id", None) is None:
            raise UsageError("process_set must be a hvd.ProcessSet that was given to init or to hvd.add_process_set.")
        if process_set.process_set_id == 0:
            return None
        if self.world.rank not in process_set.ranks:
            raise UsageError(f"Rank {self.world.rank} is not in {process_set}. Only its members may call this.")
        return tuple(sorted(process_set.ranks))

    def await_deferred(self) -> None:
        for lane in list(self._lanes.values()):
            lane.await_deferred()

    def close(self) -> None:
        """A vote that another thread is still in keeps the world's communicators: freeing them under it can crash."""
        lanes = list(self._lanes.values())
        idle = [lane for lane in lanes if lane.lock.acquire(blocking=False)]
        if len(idle) == len(lanes):
            self.world.close()
        for lane in idle:
            lane.close()
            lane.lock.release()


_current: Channel | None = None
is_tracing: Callable[[], bool] = bool


def use(channel: Channel | None) -> None:
    """Makes it the one that barriers and votes go through."""
    global _current
    _current = channel


def is_in_use(channel: Channel) -> bool:
    return channel is _current


def refuse_votes_while(test: Callable[[], bool]) -> None:
    """`test` says whether the caller runs once, while a graph is built, instead of on every call."""
    global is_tracing
    is_tracing = test


def refuse_tracing(what: str) -> None:
    if is_tracing():
        raise UsageError(
            f"hvdsafe.{what} was called while a tf.function was being traced, where it would run once and not on every "
            "call. Call it outside the function, or through tf.py_function."
        )


def require(what: str) -> Channel:
    refuse_tracing(what)
    if _current is None:
        raise UsageError(f"hvdsafe.{what} works between hvdsafe.init() and shutdown, in the process that called init.")
    return _current
