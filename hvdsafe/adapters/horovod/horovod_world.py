"""All ranks, reached through Horovod's own allgather: under Gloo, without mpi4py, or where MPI allows one thread."""

from __future__ import annotations

import json
from typing import Any, Callable

from hvdsafe.adapters.allgather_transport import AllgatherTransport
from hvdsafe.votes.channel import Transport, World


class HorovodWorld(World):
    """`make_allgather` is a framework's `Allgather`."""

    def __init__(self, rank: int, size: int, make_allgather: Callable[..., Any]) -> None:
        self.rank, self.size, self._make_allgather = rank, size, make_allgather
        self._allgathers: dict[str, Any] = {}

    def exchange(self, item: Any) -> list[Any]:
        return self._exchange("hvdsafe.link", None, item)

    def open_transport(self, process_set: Any, in_background: bool) -> Transport:
        name = f"hvdsafe.vote.{process_set.process_set_id if process_set else 0}.{in_background:d}"
        return AllgatherTransport(lambda numbers: self._exchange(name, process_set, numbers))

    def close(self) -> None:
        while self._allgathers:
            self._allgathers.popitem()[1].close()

    def _exchange(self, name: str, process_set: Any, item: Any) -> list[Any]:
        if self.size == 1:
            return [item]
        if name not in self._allgathers:
            among = {"process_set": process_set} if process_set else {}
            self._allgathers[name] = self._make_allgather(name, **among)
        lines = self._allgathers[name](json.dumps(item).encode() + b"\n")
        return [json.loads(line) for line in lines.splitlines()]
