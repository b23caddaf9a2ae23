"""Hands an event to a process of its own, which keeps network libraries out of the monitor and can be killed."""

from __future__ import annotations

import json
import os
import signal
import subprocess
from dataclasses import dataclass
from typing import Optional, Tuple

from hvdsafe.events.event import JobEvent
from hvdsafe.options import Options
from hvdsafe.util import codec, debug, paths, spawn
from hvdsafe.util.text import duration

COMMAND = "notify_command"
_START_ALLOWANCE = 1.0  # for that process to start, beyond the receivers' own time
# An event waits this long for earlier ones. A receiver that hangs must not keep the news from the others.
FOR_EARLIER_EVENTS = 3.0


@dataclass(frozen=True, repr=False)
class Receivers:
    urls: Tuple[str, ...]
    command: str
    seconds: float
    directory: str  # the job's working directory
    python_path: Optional[str]  # the job's PYTHONPATH, which hvdsafe's own processes do not inherit

    @classmethod
    def of_this_process(cls, options: Options) -> Receivers:
        return cls.of(options, paths.working_directory(), os.environ.get("PYTHONPATH"))

    @classmethod
    def of(cls, options: Options, directory: str, python_path: str | None) -> Receivers:
        return cls(options.notify, options.notify_command, options.notify_timeout, directory, python_path)

    @property
    def names(self) -> list[str]:
        """By position, because any part of a URL may be a secret."""
        urls = [f"notify URL {number}" for number in range(1, len(self.urls) + 1)]
        return urls + ([COMMAND] if self.command else [])

    @property
    def longest_delivery(self) -> float:
        """The seconds that an event can take, with its wait for earlier ones."""
        return FOR_EARLIER_EVENTS + _START_ALLOWANCE + self.seconds


def deliver(event: JobEvent, receivers: Receivers, shows_output: bool = False) -> dict[str, str]:
    """Blocks for at most the receivers' time. Gives, by name, what went wrong with each that did not take it."""
    if not receivers.names:
        return {}
    # On standard input, where `ps` does not show it.
    order = json.dumps({"event": event, "receivers": codec.encode(receivers)}).encode()
    try:
        sender = spawn.start(
            "hvdsafe.events.sender",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if shows_output else subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError as error:
        return dict.fromkeys(receivers.names, f"no process could be started: {error.strerror}")
    try:
        printed = sender.communicate(order, receivers.seconds + _START_ALLOWANCE)[0]
    except subprocess.TimeoutExpired as late:
        printed = late.output or b""
        with debug.ignoring(OSError, subprocess.TimeoutExpired):
            os.killpg(sender.pid, signal.SIGKILL)
            sender.communicate(timeout=_START_ALLOWANCE)
    failures = dict.fromkeys(receivers.names, f"no answer within {duration(receivers.seconds)}")
    if sender.returncode not in (None, 0, -signal.SIGKILL):
        failures = dict.fromkeys(receivers.names, f"the sending process ended with status {sender.returncode}")
    failures.update(json.loads(line) for line in printed.splitlines())
    return {name: failure for name, failure in failures.items() if failure}


def warning(name: str, failure: str) -> str:
    return f"warning: {name} did not take an event: {failure}. Try it with `hvdsafe doctor --notify`."
