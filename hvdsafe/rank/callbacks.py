"""The program's `on_abort` callbacks."""

from __future__ import annotations

import os
import sys
import time
from typing import Callable

from hvdsafe.model.verdict import Abort
from hvdsafe.record.writer import recorder
from hvdsafe.util import debug, threads
from hvdsafe.util.functions import takes_an_argument
from hvdsafe.util.text import say

_callbacks: list[Callable[[Abort], object]] = []


def exist() -> bool:
    return bool(_callbacks)


def run(abort: Abort, seconds: float) -> None:
    """Runs the callbacks side by side, so that one that hangs does not use up the time of the others.

    Then flushes the output.
    """
    deadline = time.monotonic() + seconds
    running = [(callback, threads.start("on-abort", _bind(callback, abort))) for callback in _callbacks]
    for callback, future in running:
        name = getattr(callback, "__name__", repr(callback))
        if not threads.finishes(future, deadline - time.monotonic()):
            say(f"on_abort callback {name} did not finish within callback_timeout (pid {os.getpid()}).")
        elif future.exception():
            say(f"on_abort callback {name} raised {future.exception()!r} (pid {os.getpid()}).")
    threads.finishes(threads.start("flush", _flush), 0.2)


def _bind(callback: Callable[..., object], abort: Abort) -> Callable[[], object]:
    return (lambda: callback(abort)) if takes_an_argument(callback) else callback


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with debug.ignoring(OSError, ValueError, AttributeError):
            stream.flush()


def on_abort(callback: Callable[..., object]) -> Callable[..., object]:
    """Runs `callback` on a thread of its own after the report is written and before the job ends.

    It takes no argument, or one: an `Abort`. It has `callback_timeout` to finish. Works as a decorator.
    """
    if not callable(callback):
        raise TypeError(f"on_abort needs something to call, not {type(callback).__name__}.")
    _callbacks.append(callback)
    recorder.note_facts(has_callbacks=True)
    return callback
