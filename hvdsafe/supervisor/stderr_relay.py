"""Passes a rank's stderr on. This is a thread of the supervisor where there is one, and otherwise a process.

It copies the pipe to its own stderr, and keeps the latest bytes in a ring for the monitor. It waits for nobody but
the log's reader, and lives until the pipe's last writer has gone, so neither a monitor nor its end can touch the log.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import select
import stat
import sys
import time

from hvdsafe.util import debug, linux

DRAIN_LIMIT = 2.0
_RING = 1 << 20
_COUNT = 8  # bytes before the ring: how many have been put into it in all
_EVERYTHING = 1 << 20
# Waking for each line of a flood costs the writer a third of its speed, so the relay lets lines gather.
_GATHERING = 0.0001
_FULL_ENOUGH = 1 << 15  # half a pipe


def count_copied(copy: int) -> int:
    return int.from_bytes(os.pread(copy, _COUNT, 0), "little")


def read_copy(copy: int, start: int, end: int) -> bytes:
    first = os.pread(copy, min(end - start, _RING - start % _RING), _COUNT + start % _RING)
    return first + os.pread(copy, end - start - len(first), _COUNT)


def await_end_of_relay(copy: int) -> None:
    """Waits until no relay runs. A relay holds this lock for as long as it lives."""
    fcntl.lockf(copy, fcntl.LOCK_EX)
    fcntl.lockf(copy, fcntl.LOCK_UN)


def _keep(copy: int, chunk: bytes) -> None:
    start = count_copied(copy)
    room = _RING - start % _RING
    os.pwrite(copy, chunk[:room], _COUNT + start % _RING)
    os.pwrite(copy, chunk[room:], _COUNT)
    os.pwrite(copy, (start + len(chunk)).to_bytes(_COUNT, "little"), 0)


def _splice(libc: ctypes.CDLL, pipe: int, length: int) -> int:
    """Moves the writes as they were made, so that short lines stay whole beside those of other writers.

    Returns how many bytes are left.
    """
    while length:
        moved = libc.splice(pipe, None, 2, None, ctypes.c_size_t(length), 0)
        if moved > 0:
            length -= moved
        elif ctypes.get_errno() in (errno.EAGAIN, errno.EINTR):
            select.select([], [2], [], 1.0)
        else:
            break
    return length


def relay(pipe: int, copy: int) -> None:
    """Bytes leave the pipe only as they are passed on, so a relay that is killed loses none."""
    libc = ctypes.CDLL(None, use_errno=True)
    goes_to_pipe = stat.S_ISFIFO(os.fstat(2).st_mode)
    peek_reader, peek_writer = os.pipe()
    while True:
        length = libc.tee(pipe, peek_writer, ctypes.c_size_t(_EVERYTHING), 0)
        if length == 0:
            return
        if length < 0:
            if ctypes.get_errno() == errno.EINTR:
                continue
            raise OSError(ctypes.get_errno(), "tee failed")
        chunk = os.read(peek_reader, length)
        with debug.ignoring(OSError):
            _keep(copy, chunk)
        left = _splice(libc, pipe, length) if goes_to_pipe else length
        if left:
            with debug.ignoring(OSError):  # with the log gone, the rank must still be able to write
                linux.write_all(2, chunk[-left:])
            os.read(pipe, left)
        if length < _FULL_ENOUGH:
            time.sleep(_GATHERING)


def can_work() -> bool:
    """Returns whether the kernel has `tee`, which some sandboxes lack."""
    source, target = os.pipe(), os.pipe()
    os.write(source[1], b".")
    has_copied = ctypes.CDLL(None).tee(source[0], target[1], ctypes.c_size_t(1), 0) == 1
    for descriptor in (*source, *target):
        os.close(descriptor)
    return bool(has_copied)


def serve(pipe: int, copy: int) -> None:
    fcntl.lockf(copy, fcntl.LOCK_EX)
    linux.resume_on_activity(pipe)
    relay(pipe, copy)


def start(pipe: int, copy: int, stderr: int | None = None) -> None:
    """Starts a process that serves the pipe once no other does. Raises OSError."""
    from hvdsafe.util import spawn  # the relay itself stays smaller without it

    spawn.start_detached(__name__, pipe, copy, descriptors=[pipe, copy], stderr=stderr)


def hand_over(pipe: int, copy: int) -> None:
    """Starts a successor for a relay that is about to end, if the pipe still has output or a writer."""
    linux.await_empty(pipe, DRAIN_LIMIT)
    if linux.pipe_events(pipe) != select.POLLHUP:
        with debug.ignoring(OSError):
            start(pipe, copy)


if __name__ == "__main__":
    linux.become_helper()
    serve(int(sys.argv[1]), int(sys.argv[2]))
