"""What the ranks tell each other at init: their options, and their monitors' addresses and public keys.

Nothing in it is a secret, because it may pass through a store that anyone can read.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping
from typing import Any, NamedTuple

from hvdsafe.adapters.backend import Exchange
from hvdsafe.launchers import launcher
from hvdsafe.link import topology
from hvdsafe.model.messages import Connect, Endpoint, Hub, Listen
from hvdsafe.options import SECRETS, Options, settle
from hvdsafe.rank.protection import Protection
from hvdsafe.record.writer import recorder
from hvdsafe.util import codec, debug
from hvdsafe.util.text import say


class _Introduction(NamedTuple):
    host: str
    network: str
    options: dict[str, Any]  # those that the rank was given, encoded
    job: str  # rank 0's to choose
    pid: int
    pid_namespace: str


class Meeting:
    """Ranks without a monitor take part too, or the rest would wait. Creating it is collective."""

    def __init__(self, rank: int, size: int, exchange: Exchange, given: Mapping[str, Any]) -> None:
        self._rank, self._size, self._exchange = rank, size, exchange
        public = {name: value for name, value in given.items() if name not in SECRETS}
        job = launcher.new_job_name() if rank == 0 else ""
        own = _Introduction(
            socket.gethostname(), _namespace("net"), codec.encode(public), job, os.getpid(), _namespace("pid")
        )
        self._ranks = [_Introduction(*introduction) for introduction in exchange(list(own))]

    @property
    def job(self) -> str:
        return self._ranks[0].job

    @property
    def stop_signal(self) -> int:
        """That of the first rank which has one, or 0."""
        return next(filter(None, (introduction.options.get("stop_signal") for introduction in self._ranks)), 0)

    def settle_options(self) -> dict[str, Any]:
        decoders = codec.field_decoders(Options)
        given = [
            {name: decoders[name](value) for name, value in introduction.options.items() if name in decoders}
            for introduction in self._ranks
        ]
        settled = settle(given, self._rank)
        if settled and self._rank == 0:
            say(
                f"warning: the ranks were not given the same {', '.join(settled)}. A given value beats the default, "
                "and the more lenient of two wins. Open MPI passes a variable to other hosts only with -x."
            )
        return settled

    def link_monitors(self, protection: Protection | None) -> None:
        first, own = self._ranks[0], self._ranks[self._rank]
        beside = [other.pid for other in self._ranks if other is not own and other.pid_namespace == own.pid_namespace]
        recorder.note_facts(other_ranks=tuple(beside))
        is_one_host = all(introduction.network == own.network for introduction in self._ranks)
        order = Listen(self._rank, self._size, os.urandom(32).hex(), is_one_host)
        endpoints = self._exchange(codec.encode(protection.listen(order) if protection else None))

        def endpoint_of(rank: int) -> Endpoint | None:
            return None if endpoints[rank] is None else codec.decode(Endpoint, endpoints[rank])

        hubs = [
            Hub(rank, self._ranks[rank].host, self._ranks[rank].network == own.network, endpoint_of(rank))
            for rank in topology.superiors(self._rank, self._size)
        ]
        below = filter(None, map(endpoint_of, topology.subordinates(self._rank, self._size)))
        if protection is not None:
            protection.connect(Connect(first.job, tuple(hubs), tuple(endpoint.public_key for endpoint in below)))


def _namespace(kind: str) -> str:
    """Returns the same for all processes that share a namespace of that kind, and so a loopback interface or pids."""
    with debug.ignoring(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{socket.gethostname()} {boot.read(8)} {os.stat(f'/proc/self/ns/{kind}').st_ino}"
    return socket.gethostname()
