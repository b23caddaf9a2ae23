"""Votes for a backend that only has an allgather."""

from __future__ import annotations

from typing import Callable

from hvdsafe.votes.channel import FLAGS, Tally, Transport


class AllgatherTransport(Transport):
    """`allgather` takes two numbers, and returns those of all members in order."""

    def __init__(self, allgather: Callable[[list[int]], list[list[int]]]) -> None:
        self._allgather = allgather

    def tally(self, name_hash: int, flags: int) -> Tally | None:
        rows = self._allgather([name_hash, flags])
        if any(row[0] != name_hash for row in rows):
            return None
        raised = [0] * FLAGS
        for member, (_, flags_of_member) in enumerate(rows):
            for flag in range(FLAGS):
                if flags_of_member >> flag & 1:
                    raised[flag] |= 1 << member
        return tuple(raised)

    def gather(self, number: int) -> list[int]:
        return [row[0] for row in self._allgather([number, 0])]
