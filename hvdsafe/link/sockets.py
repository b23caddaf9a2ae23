"""Encrypted ZeroMQ sockets between monitors that know each other's public keys.

Each monitor has a CURVE key pair, and only the public halves are exchanged. A hub admits the keys of the monitors that
report to it, so libzmq drops a stranger before any of its messages reaches Python.
"""

from __future__ import annotations

import ipaddress
import socket
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future

import psutil
import zmq
from zmq.utils import z85

from hvdsafe.link.client import Client
from hvdsafe.link.wire import MAX_MESSAGE
from hvdsafe.util import debug, spawn, threads

LOOPBACK = "127.0.0.1"
_QUEUED_MESSAGES = 64  # for each connection; this times MAX_MESSAGE bounds what one peer can make us hold
_MAX_ADDRESSES = 8


class LinkError(Exception):
    pass


def local_addresses(interface: str | None) -> list[str]:
    """Returns addresses taken from the interfaces, never from the host's name, which often resolves to loopback."""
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
    def __init__(self, private_key: str, context: zmq.Context[zmq.Socket[bytes]] | None = None) -> None:
        if not zmq.has("curve"):
            raise LinkError("this pyzmq was built without CURVE encryption; install the wheel from PyPI")
        self.context = context or zmq.Context()
        self._private_key = z85.encode(bytes.fromhex(private_key))
        self.public_key = zmq.curve_public(self._private_key).decode()
        self._admitted: frozenset[str] = frozenset()
        self._knows_whom = threading.Event()
        self._checking: Future[None] | None = None

    def admit(self, public_keys: Iterable[str]) -> None:
        self._admitted = frozenset(public_keys)
        self._knows_whom.set()

    def _check_keys(self, requests: zmq.Socket[bytes]) -> None:
        """Answers libzmq's questions on each new connection (ZAP, RFC 27) until the context is ended."""
        with requests, debug.ignoring(zmq.ZMQError):
            while True:
                version, number, *_, key = requests.recv_multipart()
                self._knows_whom.wait(spawn.START_LIMIT)  # another rank may have heard of all keys sooner
                is_admitted = z85.encode(key).decode() in self._admitted
                requests.send_multipart([version, number, b"200" if is_admitted else b"400", b"", b"", b""])

    def _new(self, kind: int) -> zmq.Socket[bytes]:
        new = self.context.socket(kind)
        new.maxmsgsize = MAX_MESSAGE
        new.rcvhwm = new.sndhwm = _QUEUED_MESSAGES
        new.handshake_ivl = 10_000
        new.linger = 200
        return new

    def listen(self, address: str, ports: Sequence[int] | None) -> tuple[zmq.Socket[bytes], int]:
        if self._checking is None:
            requests = self._new(zmq.REP)
            requests.bind("inproc://zeromq.zap.01")
            self._checking = threads.start("keys", lambda: self._check_keys(requests))
        server = self._new(zmq.ROUTER)
        server.zap_domain = b"hvdsafe"
        server.curve_secretkey = self._private_key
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

    def connect(self, hubs_key: str, address: str, port: int) -> Client:
        client = self._new(zmq.DEALER)
        client.curve_serverkey = hubs_key.encode()
        client.curve_publickey, client.curve_secretkey = self.public_key.encode(), self._private_key
        client.reconnect_ivl_max = 2000
        client.connect_timeout = 5000
        client.tcp_maxrt = 15_000  # after a partition, reconnect rather than wait out TCP's back-off
        return Client(client, f"tcp://{address}:{port}")
