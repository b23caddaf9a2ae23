"""Keeps a dead rank's connection to Open MPI's launcher open until the launcher closes it.

Open MPI 5's mpirun can crash, or hang for good, if it finds two connections broken at once while a rank waits in
MPI_Finalize. It also learns of a rank's end as its parent, and then closes the connection itself, which is safe.

The rank sends the connection into a socket that it shares with its monitor, the mailbox. It does so only on its way to
MPI_Finalize, or when the job is being ended: where a rank may exit without MPI_Finalize, it is the broken connection
that lets the others through.
"""

from __future__ import annotations

import array
import os
import re
import select
import socket

from hvdsafe.util import debug, linux
from hvdsafe.util.descriptors import OwnedDescriptors

_LIMIT = 10.0  # a script around the rank may go on for any time
_SPACING = 0.2  # so that monitors which reach the limit do not all close at once


class Mailbox:
    """The rank's side. `reader` is None under other launchers."""

    def __init__(self, descriptors: OwnedDescriptors) -> None:
        self.reader: int | None = None
        self._descriptors, self._launcher = descriptors, _address_of_launcher()
        if self._launcher is not None:
            reader, writer = socket.socketpair(type=socket.SOCK_DGRAM)
            with reader, writer:
                self.reader = descriptors.duplicate(reader.fileno())
                self._writer = descriptors.duplicate(writer.fileno())

    def send_connection(self) -> None:
        """Does nothing in a program that has not started MPI. Raises OSError."""
        if self.reader is None or not self._descriptors.is_intact(self._writer):
            return
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            if linux.peer_of(descriptor) == self._launcher:
                rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor]))
                with socket.fromfd(self._writer, socket.AF_UNIX, socket.SOCK_DGRAM) as writer:
                    writer.sendmsg([b"."], [rights], socket.MSG_DONTWAIT)
                return


def _address_of_launcher() -> tuple[str, int] | None:
    # Open MPI 3 to 5 all set this one of PMIx's variables.
    found = re.search(r";tcp4://([\d.]+):(\d+)$", os.environ.get("PMIX_SERVER_URI2", ""))
    return (found[1], int(found[2])) if found and "OMPI_COMM_WORLD_RANK" in os.environ else None


def to_peers(connections: list[int]) -> list[int]:
    """Returns those of a rank's connections that do not lead to the launcher."""
    return [connection for connection in connections if linux.peer_of(connection) != _address_of_launcher()]


def hold_until_closed(mailbox: int, copies: list[int]) -> None:
    """Holds the connection.

    This is the monitor's last act, once its rank is dead. A rank that has finished MPI has closed the connection
    itself. One that could not send it may have it among the `copies` that the monitor has taken.
    """
    connection = array.array("i")
    with socket.socket(fileno=mailbox) as reader, debug.ignoring(OSError):
        _, received, _, _ = reader.recvmsg(1, socket.CMSG_SPACE(connection.itemsize), socket.MSG_DONTWAIT)
        for _, _, numbers in received:
            connection.frombytes(numbers)
    connection.extend(copy for copy in copies if linux.peer_of(copy) == _address_of_launcher())
    if not connection:
        return
    # A script around the rank may read the log to its end before it exits, and the launcher waits for that script.
    linux.point_at_nothing(2)
    poller = select.poll()
    poller.register(connection[0], select.POLLRDHUP)
    seconds = _LIMIT + _SPACING * int(os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK", 0))
    is_closed = bool(poller.poll(1000 * seconds))
    debug.log(f"the launcher has {'closed' if is_closed else 'kept'} the rank's connection")
