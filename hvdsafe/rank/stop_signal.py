"""Turns `stop_signal` into a request to stop, and tells the user if the program has nothing that reads it."""

from __future__ import annotations

import atexit
import os
import queue
import re
import signal
import sys
import threading
import time
from pathlib import Path

from hvdsafe.errors import UsageError
from hvdsafe.record import layout
from hvdsafe.record.writer import recorder
from hvdsafe.retry import protocol
from hvdsafe.util import debug, threads
from hvdsafe.util.text import say
from hvdsafe.votes.stop_request import stop_request

_POLL = 0.2
_WAYS_TO_VOTE = ("hvdsafe", "agree", "iterate")  # a module that votes has one of these among its names
_VOTE = re.compile(rb"\b(agree|iterate)( *\(| +as )")
# It is named as a request that got no answer, and rank 0's monitor removes those when the job ends.
_WARNED = "ask-stop-signal"


class StopSignal:
    def __init__(self) -> None:
        self.job_folder: Path | None = None
        self._arrivals: queue.SimpleQueue[int] = queue.SimpleQueue()  # a signal handler may put to this kind
        self._arrived: int | None = None
        self._pid: int | None = None
        self._warning = threading.Lock()
        self._has_warned = False

    def listen(self, number: int) -> None:
        if not number:
            return
        if threading.current_thread() is not threading.main_thread():
            raise UsageError("stop_signal needs init to be called on the main thread, where Python handles signals.")
        if self._pid != os.getpid():
            self._pid, training = os.getpid(), recorder.thread.slot
            threads.start("stop-signal", lambda: self._warn_while_training(training.words))
            atexit.register(self._warn_if_unread)
        signal.signal(number, self._on_signal)
        stop_request.on_heed = self._tell_retry

    def _on_signal(self, number: int, _: object) -> None:
        stop_request.is_made, self._arrived = True, number
        self._arrivals.put(number)

    def _tell_retry(self) -> None:
        if self._arrived is not None:
            stop_request.on_heed = bool
            with debug.ignoring(OSError):
                os.write(2, protocol.line(f"{protocol.STOPPING} {128 + self._arrived}").encode())

    def _warn_while_training(self, counters: memoryview) -> None:
        # The exit is too late for a job that runs into its time limit.
        self._arrivals.get()
        recorder.note_facts(is_stopping=True)  # not in the handler, which may have interrupted another such note
        # A program that is still starting may have yet to import the code that votes.
        while not _is_read() and not _is_training(counters):
            time.sleep(_POLL)
        if not _is_read() and not _may_vote_later():
            self._warn_if_unread()

    def _warn_if_unread(self) -> None:
        if self._arrived is None or _is_read() or self._pid != os.getpid():
            return
        with self._warning:
            if not self._has_warned and self._is_first_to_warn():
                say(
                    f"warning: {signal.Signals(self._arrived).name}, the stop_signal, has arrived, but nothing in this "
                    "program reads it, so it stops nothing. Loop over hvdsafe.iterate(batches), or leave the loop when "
                    "hvdsafe.agree(True) is false, and then save. Or else unset stop_signal."
                )
            self._has_warned = True

    def _is_first_to_warn(self) -> bool:
        # The signal may have reached any of the ranks, and with no vote they can agree only through a file.
        try:
            if self.job_folder is not None:
                (self.job_folder / _WARNED).touch(exist_ok=False)
        except FileExistsError:
            return False
        except OSError as error:
            debug.ignored(error)  # several warnings are better than none
        return True


def _is_read() -> bool:
    return stop_request.has_reader or stop_request.has_toolkit


def _is_training(counters: memoryview) -> bool:
    # Barriers and broadcasts are also part of starting up, so it takes more of those.
    return recorder.header[layout.STEPS] >= 2 or counters[layout.REDUCTIONS] >= 2 or counters[layout.COLLECTIVES] >= 20


def _may_vote_later() -> bool:
    """Returns whether the program's source has a vote, such as one at the end of an epoch that is still under way."""
    if "hvdsafe.keras" in sys.modules:
        return True
    for name, module in sys.modules.copy().items():
        with debug.ignoring(AttributeError, KeyError, OSError, TypeError):
            names = object.__getattribute__(module, "__dict__")  # any other way would load a lazy module
            knows_us = name == "__main__" or any(way in names for way in _WAYS_TO_VOTE)
            if knows_us and name.partition(".")[0] != "hvdsafe":
                source = Path(names["__file__"]).read_bytes()
                if b"hvdsafe" in source and _VOTE.search(source):
                    return True
    return False
