"""Sends this process's stderr through the relay, so that the monitor can read along, and takes it back."""

from __future__ import annotations

import os
import stat
from typing import NamedTuple

from hvdsafe.supervisor import stderr_relay
from hvdsafe.util import debug, linux, threads
from hvdsafe.util.descriptors import OwnedDescriptors


class RelayDescriptors(NamedTuple):
    reader: int
    writer: int
    copy: int  # of the latest output, for the monitor
    original: int  # where stderr led before


def open_relay(descriptors: OwnedDescriptors) -> RelayDescriptors:
    """Opens what a relay needs, without starting one."""
    copy = descriptors.adopt(linux.memory_file("hvdsafe-stderr"))
    return RelayDescriptors(*descriptors.pipe(), copy, descriptors.duplicate(2))


def needs_relay() -> bool:
    # A file can be read where it is. A terminal stays a terminal: progress bars and colours depend on it.
    with debug.ignoring(OSError):
        return not (os.isatty(2) or stat.S_ISREG(os.fstat(2).st_mode)) and stderr_relay.can_work()
    return False


class StderrRoute:
    def __init__(self, descriptors: OwnedDescriptors, running: RelayDescriptors | None) -> None:
        """Starts a relay unless one is `running`. Raises OSError if that fails."""
        self._descriptors = descriptors
        # This process keeps the reading end open as well, so that a dead relay means neither SIGPIPE nor lost lines.
        opened = map(descriptors.duplicate, running) if running else open_relay(descriptors)
        self.pipe, self._writer, self.copy, self.original = opened
        if running is None:
            stderr_relay.start(self.pipe, self.copy, self.original)

    def relay_if_needed(self) -> None:
        """Passes the pipe on from a thread if the relay dies. This is for a rank that has no monitor to replace it."""
        own = OwnedDescriptors()  # this may outlive the session
        pipe, copy, original = map(own.duplicate, (self.pipe, self.copy, self.original))
        os.register_at_fork(after_in_child=own.close_all)  # or a daemon would keep the launcher's pipe open

        def pass_on() -> None:
            stderr_relay.await_end_of_relay(copy)
            for chunk in iter(lambda: os.read(pipe, 1 << 16), b""):
                with debug.ignoring(OSError):
                    linux.write_all(original, chunk)
            own.close_all()

        threads.start("stderr", pass_on)
        self.restore()

    def divert(self) -> None:
        with debug.ignoring(OSError):
            # After 2>&1 both take the same way, or their lines would overtake each other.
            if os.path.samestat(os.fstat(1), os.fstat(2)) and not stat.S_ISCHR(os.fstat(1).st_mode):
                os.dup2(self._writer, 1)
        os.dup2(self._writer, 2)
        self._descriptors.close(self._writer)

    def restore(self) -> None:
        """Takes stderr back, unless the log's reader is behind: later lines would overtake those in the pipe."""
        is_intact = self._descriptors.is_intact(self.pipe) and self._descriptors.is_intact(self.original)
        if is_intact and linux.await_empty(self.pipe, stderr_relay.DRAIN_LIMIT):
            for stream in (1, 2):
                with debug.ignoring(OSError):
                    if os.path.samestat(os.fstat(stream), os.fstat(self.pipe)):  # unless the program has moved it since
                        os.dup2(self.original, stream)
