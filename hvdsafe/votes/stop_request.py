"""A request to stop that comes from outside the program, and that its votes read."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class StopRequest:
    """Plain flags, since a signal handler must not take an Event's lock."""

    number: int = 0  # of the signal that makes it; 0 in a job without one
    is_made: bool = False
    has_reader: bool = False

    @property
    def status(self) -> int:
        """The exit status of a job that has stopped for it, which is what a shell shows for that signal."""
        return 128 + self.number

    def read(self) -> bool:
        self.has_reader = True
        return self.is_made


stop_request = StopRequest()
