"""Asks the kernel for the bytes of TCP sockets, which /proc/PID/io leaves out, and for the other end of a socket."""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from hvdsafe.model.samples import Counters
from hvdsafe.util import debug

# See sock_diag(7).
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_ERROR, _DONE = 2, 3
_INET_DIAG_INFO = _UNIX_DIAG_PEER = 2
_UDIAG_SHOW_PEER = 4
_OPEN_STATES = 0xFFF & ~(1 << 6 | 1 << 10)  # all but TIME_WAIT and LISTEN
_HEADER = struct.Struct("IHHII")
_TCP_REQUEST = struct.Struct("BBBxI48x")
_UNIX_REQUEST = struct.pack("B3xIII8x", socket.AF_UNIX, 0xFFF, 0, _UDIAG_SHOW_PEER)
_TCP_SOCKET = struct.Struct("4x2s2s16s16s28xI")  # inet_diag_msg: both ports, both addresses, and the inode
_UNIX_SOCKET = struct.Struct("4xI8x")
_ATTRIBUTE = struct.Struct("HH")
_TCP_INFO = struct.Struct("120xQQII")
_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"
# MPI and Gloo exchange smaller messages than this all the time, to find out whether there is anything to do.
_DATA_SEGMENT = 512


class Traffic(NamedTuple):
    sent: int = 0
    received: int = 0
    segments_sent: int = 0
    segments_received: int = 0

    @property
    def byte_count(self) -> int:
        return self.sent + self.received

    def since(self, earlier: Traffic) -> Counters:
        sent, received, segments_sent, segments_received = (now - then for now, then in zip(self, earlier))
        return Counters(
            sent=sent if sent >= _DATA_SEGMENT * segments_sent else 0,
            received=received if received >= _DATA_SEGMENT * segments_received else 0,
            messages=segments_received if received else 0,  # a keep-alive has no bytes
        )


class _TcpSocket(NamedTuple):
    inode: int
    here: bytes
    there: bytes
    traffic: Traffic


def traffic_by_inode() -> dict[int, Traffic]:
    """Returns that of all TCP sockets in this network namespace. Raises OSError."""
    return {found.inode: found.traffic for found in _tcp_sockets()}


def peer_of(inode: int) -> int | None:
    """Returns the inode of the other end: 0 if there is none, and None if it is on another host. Raises OSError."""
    sockets = _tcp_sockets()
    for own in sockets:
        if own.inode == inode:
            return next((found.inode for found in sockets if (found.here, found.there) == (own.there, own.here)), None)
    for body in _dump(_UNIX_REQUEST):
        if _UNIX_SOCKET.unpack_from(body)[0] == inode:
            peer = dict(_records(body[_UNIX_SOCKET.size :], _ATTRIBUTE)).get(_UNIX_DIAG_PEER, bytes(4))
            return int(struct.unpack("I", peer)[0])
    return 0


def _tcp_sockets() -> list[_TcpSocket]:
    found = list(_tcp_sockets_of(socket.AF_INET))
    with debug.ignoring(OSError):  # a kernel without IPv6
        found += _tcp_sockets_of(socket.AF_INET6)
    return found


def _tcp_sockets_of(family: int) -> Iterator[_TcpSocket]:
    for body in _dump(_TCP_REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), _OPEN_STATES)):
        info = dict(_records(body[_TCP_SOCKET.size :], _ATTRIBUTE)).get(_INET_DIAG_INFO)
        if info is None:
            continue
        if len(info) < _TCP_INFO.size:
            raise OSError("kernels before 4.2 do not count them")
        port, other_port, address, other_address, inode = _TCP_SOCKET.unpack_from(body)
        if family == socket.AF_INET:  # the other end may be an IPv6 socket
            address, other_address = _IPV4_IN_IPV6 + address[:4], _IPV4_IN_IPV6 + other_address[:4]
        yield _TcpSocket(inode, address + port, other_address + other_port, Traffic(*_TCP_INFO.unpack_from(info)))


def _dump(request: bytes) -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(2.0)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0) + request)
        while True:
            for kind, body in _records(kernel.recv(1 << 16), _HEADER):
                if kind in (_ERROR, _DONE):
                    number = -struct.unpack_from("i", body)[0]
                    if number:
                        raise OSError(number, os.strerror(number))
                    return
                yield body


def _records(raw: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Yields the type and the body of netlink's messages, or of their attributes. Both begin with a length."""
    start = 0
    while start + header.size <= len(raw):
        length, kind = header.unpack_from(raw, start)[:2]
        yield kind, raw[start + header.size : start + length]
        start += max((length + 3) & ~3, header.size)
