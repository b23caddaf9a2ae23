"""Votes over MPI, on duplicates of the job's communicator. Importing this starts MPI."""

from __future__ import annotations

import array
import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

from mpi4py import MPI

from hvdsafe.votes.channel import FLAGS, NO_FLAGS, Tally, Transport, World

_HASH_BITS = 64
_HASH_MASK = (1 << _HASH_BITS) - 1
_SPIN = 10e-6
_YIELD = 0.001
_LONGEST_NAP = 0.002


def _wait(request: MPI.Request) -> None:
    """Spins, then yields, then naps for a twentieth of the time waited: a long wait costs no core and little delay."""
    test, began = request.Test, time.monotonic()
    while not test():
        waited = time.monotonic() - began
        if waited > _YIELD:  # even the shortest nap makes this rank late for the next vote, so it comes last
            time.sleep(min(waited / 20, _LONGEST_NAP))
        elif waited > _SPIN:  # the rank that we wait for may be waiting for this very core
            os.sched_yield()


class MpiTransport(Transport):
    """A vote is a bitwise OR of all ballots. In round k, each rank passes what it knows to the one 2**k further on.

    That is quicker than Open MPI's and MPICH's own Iallreduce where ranks have to wait for a core.
    """

    def __init__(self, comm: MPI.Comm) -> None:
        self._comm, self._rank, self._size = comm, comm.rank, comm.size
        self._length = (2 * _HASH_BITS + FLAGS * self._size + 7) // 8
        self._known, self._heard = bytearray(self._length), bytearray(self._length)
        self._rounds = [
            [
                comm.Recv_init(self._heard, (self._rank - 2**number) % self._size),
                comm.Send_init(self._known, (self._rank + 2**number) % self._size),
            ]
            for number in range((self._size - 1).bit_length())
        ]
        self._round, self._is_under_way = len(self._rounds), False
        self._ballot, self._ballot_of = b"", (-1, 0)

    def tally(self, name_hash: int, flags: int) -> Tally | None:
        if self._round < len(self._rounds):  # an exception from a signal handler has cut the last vote short
            self._spread()
        if (name_hash, flags) != self._ballot_of:
            self._ballot, self._ballot_of = self._make_ballot(name_hash, flags), (name_hash, flags)
        self._known[:], self._round = self._ballot, 0
        self._spread()
        if not flags and self._known == self._ballot:
            return NO_FLAGS
        result = int.from_bytes(self._known, "little")
        if result & result >> _HASH_BITS & _HASH_MASK:
            return None
        everyone = (1 << self._size) - 1
        return tuple(result >> self._first_bit_of(flag) & everyone for flag in range(FLAGS))

    def _first_bit_of(self, flag: int) -> int:
        return 2 * _HASH_BITS + flag * self._size

    def _make_ballot(self, name_hash: int, flags: int) -> bytes:
        # The hash and its complement share a set bit only if two hashes differ.
        ballot = name_hash | (name_hash ^ _HASH_MASK) << _HASH_BITS
        for flag in range(FLAGS):
            if flags >> flag & 1:
                ballot |= 1 << (self._first_bit_of(flag) + self._rank)
        return ballot.to_bytes(self._length, "little")

    def _spread(self) -> None:
        while self._round < len(self._rounds):
            receiving, sending = self._rounds[self._round]
            if not self._is_under_way:
                self._is_under_way = True
                receiving.Start()
                sending.Start()
            _wait(receiving)
            if not sending.Test():
                _wait(sending)
            if self._heard != self._known:
                both = int.from_bytes(self._heard, "little") | int.from_bytes(self._known, "little")
                self._known[:] = both.to_bytes(self._length, "little")
            self._round, self._is_under_way = self._round + 1, False

    def gather(self, number: int) -> list[int]:
        sent, numbers = array.array("q", [number]), array.array("q", bytes(8 * self._size))
        _wait(self._comm.Iallgather([sent, MPI.INT64_T], [numbers, MPI.INT64_T]))
        return numbers.tolist()

    def close(self) -> None:
        for requests in self._rounds:
            for request in requests:
                request.Free()


@contextlib.contextmanager
def fatal_errors() -> Iterator[None]:
    # Importing mpi4py makes MPI's errors return. Horovod's communicators would inherit that, and it checks few.
    before = MPI.COMM_WORLD.Get_errhandler() if MPI.Is_initialized() and not MPI.Is_finalized() else None
    if before is not None:
        MPI.COMM_WORLD.Set_errhandler(MPI.ERRORS_ARE_FATAL)
    try:
        yield
    finally:
        if before is not None:
            MPI.COMM_WORLD.Set_errhandler(before)


def is_usable() -> bool:
    # Votes are cast from several threads, and Horovod's thread calls MPI all the time.
    return MPI.Is_initialized() and not MPI.Is_finalized() and MPI.Query_thread() == MPI.THREAD_MULTIPLE


class MpiWorld(World):
    """The ranks of `comm`, which is a communicator, a list of ranks, or None for all. Creating it is collective."""

    def __init__(self, comm: Any) -> None:
        self._base: Any
        if isinstance(comm, MPI.Comm):
            self._base = comm.Dup()
        elif comm is not None and len(comm):
            self._base = _part_of(MPI.COMM_WORLD, list(comm), tag=0)
        else:
            self._base = MPI.COMM_WORLD.Dup()
        self.rank, self.size = self._base.rank, self._base.size
        self._comms = [self._base.Dup(), self._base.Dup()]
        self._transports: list[MpiTransport] = []

    def exchange(self, item: Any) -> list[Any]:
        return list(self._base.allgather(item))

    def open_transport(self, process_set: Any, in_background: bool) -> MpiTransport:
        if process_set is None:
            comm = self._comms[in_background]
        else:
            comm = _part_of(self._base, sorted(process_set.ranks), tag=2 * process_set.process_set_id + in_background)
            self._comms.append(comm)
        transport = MpiTransport(comm)
        self._transports.append(transport)
        return transport

    def close(self) -> None:
        if not MPI.Is_finalized():
            for transport in self._transports:
                transport.close()
            for comm in (*self._comms, self._base):
                comm.Free()


def _part_of(comm: Any, ranks: list[int], tag: int) -> Any:
    whole = comm.Get_group()
    part = whole.Incl(ranks)
    try:
        return comm.Create_group(part, tag)
    finally:
        part.Free()
        whole.Free()
