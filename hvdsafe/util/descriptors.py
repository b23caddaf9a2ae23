"""Descriptors that hvdsafe keeps in the user's process, where the program may close them or reuse their numbers."""

from __future__ import annotations

import fcntl
import os
import resource

from hvdsafe.util import debug

_HIGH_NUMBER = 700
_HIGHEST_NUMBER = 16383  # the kernel's table grows to hold it, and every fork copies that


def copy_from(lowest: int, descriptor: int) -> int:
    """Returns a copy with the first free number from `lowest` on."""
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, lowest)


class OwnedDescriptors:
    def __init__(self) -> None:
        self._files: dict[int, os.stat_result] = {}

    def duplicate(self, descriptor: int) -> int:
        """Copies a descriptor.

        The copy has a high number, which the program is unlikely to get for a file of its own if it closes ours.
        """
        lowest = min(_HIGH_NUMBER, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        copy = copy_from(lowest, descriptor)
        self._files[copy] = os.fstat(copy)
        return copy

    def adopt_at_top(self, descriptor: int) -> int:
        """Gives it the number that the program would get last. That is for one that is written to without a check."""
        highest = min(_HIGHEST_NUMBER, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 1)
        with debug.ignoring(OSError):  # it is taken
            copy = copy_from(highest, descriptor)
            self._files[copy] = os.fstat(copy)
            os.close(descriptor)
            return copy
        return self.adopt(descriptor)

    def adopt(self, descriptor: int) -> int:
        """Takes it over, under another number."""
        try:
            return self.duplicate(descriptor)
        finally:
            os.close(descriptor)

    def pipe(self, flags: int = 0) -> tuple[int, int]:
        reader, writer = os.pipe2(flags | os.O_CLOEXEC)
        try:
            return self.duplicate(reader), self.duplicate(writer)
        finally:
            os.close(reader)
            os.close(writer)

    def is_intact(self, descriptor: int) -> bool:
        with debug.ignoring(OSError):
            return descriptor in self._files and os.path.samestat(os.fstat(descriptor), self._files[descriptor])
        return False

    def are_intact(self) -> bool:
        return all(map(self.is_intact, list(self._files)))

    def disown(self, descriptor: int) -> None:
        """Leaves it open for good."""
        self._files.pop(descriptor, None)

    def close(self, descriptor: int) -> None:
        if self.is_intact(descriptor):
            os.close(descriptor)
        self.disown(descriptor)

    def close_all(self) -> None:
        for descriptor in list(self._files):
            self.close(descriptor)
