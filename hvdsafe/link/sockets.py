"""ZeroMQ sockets that admit only holders of the job's secret.

A hub's CURVE key pair is derived from the secret, and its public half is never sent. A client must know that half
to get past the first message of the handshake, so libzmq drops a stranger before any of its bytes reach Python.
"""

from __future__ import annotations

import hashlib
import ipaddress
import socket
from collections.abc import Sequence

import psutil
import zmq
from zmq.utils import z85

from hvdsafe.link.client import Client
from hvdsafe.link.wire import MAX_MESSAGE
from hvdsafe.util import debug

LOOPBACK = "127.0.0.1"
_QUEUED_MESSAGES = 64  # for each connection; this times MAX_MESSAGE bounds what one peer can make us hold
_MAX_ADDRESSES = 8


class LinkError(Exception):
    pass


def local_addresses(interface: str | None) -> list[str]:
    """Taken from the interfaces, never from the host's name, which often resolves to loopback."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found = [
        (name, entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and name.partition(":")[0] in up
    ]
    if interface is None:
        return [address for _, address in found if not address.startswith("127.")][:_MAX_ADDRESSES]
    chosen = [address for name, address in found if name == interface or _is_within(address, interface)]
    if not chosen:
        known = ", ".join(f"{name} ({address})" for name, address in found)
        raise LinkError(f"interface '{interface}' matches none of {known}")
    return chosen[:1]


def _is_within(address: str, network: str) -> bool:
    try:
        return ipaddress.ip_address(address) in ipaddress.ip_network(network, strict=False)
    except ValueError:
        return False


class Sockets:
    def __init__(self, secret: str, context: zmq.Context[zmq.Socket[bytes]] | None = None) -> None:
        if not zmq.has("curve"):
            raise LinkError("this pyzmq was built without CURVE encryption; install the wheel from PyPI")
        self.context = context or zmq.Context()
        self._secret = secret

    def _key_of(self, hub: int) -> bytes:
        """One for each hub: an address that all hosts have, like Docker's, can lead to another hub on the same port."""
        return bytes(z85.encode(hashlib.sha256(f"hvdsafe hub {hub} {self._secret}".encode()).digest()))

    def _new(self, kind: int) -> zmq.Socket[bytes]:
        new = self.context.socket(kind)
        new.maxmsgsize = MAX_MESSAGE
        new.rcvhwm = new.sndhwm = _QUEUED_MESSAGES
        new.handshake_ivl = 10_000
        new.linger = 200
        return new

    def listen(self, hub: int, address: str, ports: Sequence[int] | None) -> tuple[zmq.Socket[bytes], int]:
        server = self._new(zmq.ROUTER)
        server.curve_secretkey = self._key_of(hub)
        server.curve_server = True
        server.backlog = 1024
        for port in range(ports[0], ports[1] + 1) if ports else ("*",):
            try:
                server.bind(f"tcp://{address}:{port}")
            except zmq.ZMQError as error:
                debug.ignored(error)
                continue
            return server, int(server.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        server.close()
        raise LinkError(f"no free port on {address}" + (f" from {ports[0]} to {ports[1]}" if ports else ""))

    def connect(self, hub: int, address: str, port: int) -> Client:
        client = self._new(zmq.DEALER)
        client.curve_serverkey = zmq.curve_public(self._key_of(hub))
        client.curve_publickey, client.curve_secretkey = zmq.curve_keypair()
        client.reconnect_ivl_max = 2000
        client.connect_timeout = 5000
        client.tcp_maxrt = 15_000  # after a partition, reconnect rather than wait out TCP's back-off
        return Client(client, f"tcp://{address}:{port}")
