"""A request to stop that comes from outside the program, and that its votes read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable


@dataclass
class StopRequest:
    """Plain flags, since a signal handler must not take an Event's lock."""

    is_made: bool = False
    has_reader: bool = False  # the program has a vote of its own
    # The signal at which hvdsafe stops a toolkit's loop. It is the same on all ranks, since they then vote; 0 for none.
    toolkit_signal: int = 0
    has_toolkit: bool = False  # such a loop is running
    on_heed: Callable[[], object] = bool  # is called when a vote acts on the request

    def read(self) -> bool:
        self.has_reader = True
        if self.is_made:
            self.on_heed()
        return self.is_made


stop_request = StopRequest()
