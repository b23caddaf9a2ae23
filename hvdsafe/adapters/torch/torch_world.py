"""The ranks of a torch.distributed job. They meet in its store, and vote in Gloo groups that PyTorch does not list."""

from __future__ import annotations

import array
import datetime
import importlib
import itertools
import json
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from hvdsafe.adapters.allgather_transport import AllgatherTransport
from hvdsafe.adapters.polling import poll
from hvdsafe.adapters.torch import torch_groups
from hvdsafe.errors import UsageError
from hvdsafe.votes.channel import Transport, World

_LEFT_TO_THE_MONITOR = datetime.timedelta(days=24)  # the most milliseconds that an int holds
_ABSENT = "?"
_MEETING = "hvdsafe/meeting"


class _ProcessSet(NamedTuple):
    process_set_id: object
    ranks: Sequence[int]


class TorchWorld(World):
    """The store is polled, since a wait in it would lock the program's other threads out."""

    def __init__(self, rank: int, size: int, store: Any, patience: float, first_patience: float = math.inf) -> None:
        """After `first_patience`, rank 0 calls the meeting off if some rank has not come."""
        self._first_patience = min(first_patience, patience)
        self.rank, self.size, self._store, self._patience = rank, size, store, patience
        self._prefix = f"hvdsafe/{os.urandom(8).hex()}"  # rank 0's holds for all
        self._rounds = itertools.count()
        self._groups: list[_VotingGroup] = []

    def exchange(self, item: Any) -> list[Any]:
        """Raises TimeoutError."""
        number = next(self._rounds)
        return self._collect(number, item) if self.rank == 0 else self._hand_in(number, item)

    def _collect(self, number: int, item: Any) -> list[Any]:
        # After a restart the store may still hold the keys of the attempt before, so each meeting has its own.
        self._store.set(_MEETING, self._prefix)
        keys = [f"{self._prefix}/{number}/{rank}" for rank in range(1, self.size)]
        try:
            items = [item, *(json.loads(self._await_key(key, number)) for key in keys)]
        except TimeoutError:
            self._store.set(f"{self._prefix}/{number}", "null")
            raise
        self._store.set(_MEETING, _ABSENT)
        self._store.set(f"{self._prefix}/{number}", json.dumps(items))
        # This process may be the store's host, so it must not go on to its exit before all have read.
        read = f"{self._prefix}/{number}/read"
        poll(lambda: self._store.add(read, 0) == self.size - 1, self._patience)
        return items

    def _hand_in(self, number: int, item: Any) -> list[Any]:
        has_handed_in = False

        def answer() -> str:
            nonlocal has_handed_in
            prefix = self._peek(_MEETING) if number == 0 else self._prefix
            if prefix and (prefix != self._prefix or not has_handed_in):
                self._prefix, has_handed_in = prefix, True
                self._store.set(f"{prefix}/{number}/{self.rank}", json.dumps(item))
            return self._peek(f"{self._prefix}/{number}")

        items = json.loads(poll(answer, self._patience))
        if items is None:
            raise TimeoutError("rank 0 has given up waiting for the rest")
        self._store.add(f"{self._prefix}/{number}/read", 1)
        return list(items)

    def _peek(self, key: str) -> str:
        # Unlike get, this returns at once if there is no such key.
        value = self._store.compare_set(key, _ABSENT, _ABSENT).decode()
        return "" if value == _ABSENT else str(value)

    def _await_key(self, key: str, number: int) -> str:
        return poll(lambda: self._peek(key), self._patience if number else self._first_patience)

    def as_process_set(self, given: Any) -> _ProcessSet:
        try:
            name, ranks = torch_groups.name_and_ranks(given)
        except (KeyError, TypeError):
            raise UsageError("process_set must be a group from new_group that this rank is a member of.") from None
        return _ProcessSet(0 if torch_groups.is_default(given) else f"group {name}", ranks)

    def open_transport(self, process_set: Any, in_background: bool) -> Transport:
        """Opens it at the first vote, so that a job without votes opens no connection."""
        name, ranks = process_set or ("all", range(self.size))
        if len(ranks) == 1:
            return AllgatherTransport(lambda numbers: [numbers])
        prefix = f"{self._prefix}/votes/{name}/{ranks[0]}/{in_background:d}"
        self._store.add(f"{prefix}/arrived", 1)
        poll(lambda: self._store.add(f"{prefix}/arrived", 0) == len(ranks), _LEFT_TO_THE_MONITOR.total_seconds())
        self._groups.append(_VotingGroup(self._store, prefix, ranks.index(self.rank), len(ranks)))
        return AllgatherTransport(self._groups[-1].allgather)

    def close(self) -> None:
        # A store that outlived its process group would keep its port, and its old keys, for the next one.
        self._store, self._groups = None, []


class _VotingGroup:
    def __init__(self, store: Any, prefix: str, position: int, size: int) -> None:
        torch, dist = importlib.import_module("torch"), importlib.import_module("torch.distributed")
        self._group = dist.ProcessGroupGloo(dist.PrefixStore(prefix, store), position, size, _LEFT_TO_THE_MONITOR)
        self._position, self._zeros = position, array.array("q", [0, 0] * size)
        self._table = array.array("q", self._zeros)
        with torch.inference_mode(False):  # Gloo's threads write to it
            self._tensor = torch.frombuffer(self._table, dtype=torch.int64)
        self._work: Any = None

    def allgather(self, numbers: list[int]) -> list[list[int]]:
        table = self._table
        table[:] = self._zeros
        table[2 * self._position], table[2 * self._position + 1] = numbers
        # Kept, so that no thread of Gloo's needs the GIL to free it while Python exits.
        self._work = self._group.allreduce([self._tensor])
        self._work.wait()
        return [table[start : start + 2].tolist() for start in range(0, len(table), 2)]
