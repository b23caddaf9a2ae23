"""The connection to one address of a hub.

Nothing is sent while the hub is away, because it would arrive stale. ZeroMQ's `immediate` would see to that, but it
also drops what has arrived unread when the hub closes, and a hub's last words are the ones that matter most.
"""

from __future__ import annotations

import os
import struct

import zmq

from hvdsafe.util import debug


class Client:
    """Poll both `socket` and `events` for input."""

    def __init__(self, socket: zmq.Socket[bytes], endpoint: str) -> None:
        self.socket = socket
        wanted = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self.events = socket.get_monitor_socket(wanted, f"inproc://{os.urandom(8).hex()}")
        self.is_new = False  # set by each connection, for the owner to clear
        self._is_connected = False
        socket.connect(endpoint)

    def read_events(self) -> None:
        while self.events.poll(0):
            # pyzmq's own reader of events imports asyncio and OpenSSL, which would add 6 MB to each monitor.
            event = struct.unpack_from("H", self.events.recv_multipart()[0])[0]
            self._is_connected = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
            self.is_new = self._is_connected

    def is_connected(self) -> bool:
        self.read_events()
        return self._is_connected

    def send(self, raw: bytes) -> None:
        if self.is_connected():
            with debug.ignoring(zmq.Again):
                self.socket.send(raw, zmq.NOBLOCK)

    def close(self, linger: int | None = None) -> None:
        self.socket.disable_monitor()  # first, or libzmq's thread would block on its next event
        self.events.close(linger=0)
        self.socket.close(linger)
