"""Runs a rescue function on a thread of its own, and finds out what it did."""

from __future__ import annotations

import glob
import os
import threading
import time
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Callable

from hvdsafe.adapters import checkpoints, error_text
from hvdsafe.adapters.mpi import mpi_calls
from hvdsafe.model import saves
from hvdsafe.rescuing.gate import CollectiveInRescue, gate
from hvdsafe.util import debug, threads
from hvdsafe.util.text import duration, shorten

_LOOK_PERIOD = 0.25
_COLLECTIVE_MODULES = ("hvdsafe.", "horovod", "tensorflow", "torch.distributed", "torch.nn", "torch._")


class SaveFailed(Exception):
    """Its text follows "failed to save:"."""


class Saving(checkpoints.Listener):
    def __init__(self) -> None:
        self._earlier_threads = set(threading.enumerate())
        self._ident: int | None = None
        self._began_on = time.time()
        self._files: set[str] = set()
        self._has_saved_natively = False

    def run(self, save: Callable[[], object], seconds: float) -> str:
        """Returns the path that `save` has returned, if any. Raises SaveFailed."""

        def work() -> object:
            self._ident = threading.get_ident()
            return save()

        checkpoints.follow(self)
        gate.is_on_saving_thread = self._is_on_saving_thread
        saving, deadline, unseen_before = threads.start("rescue", work), time.monotonic() + seconds, ""
        while not threads.finishes(saving, min(_LOOK_PERIOD, deadline - time.monotonic())):
            unseen = self._unseen_collective()
            if unseen and unseen == unseen_before:
                raise SaveFailed(unseen)
            if time.monotonic() >= deadline:
                raise SaveFailed(f"it did not finish within {duration(seconds)}")
            unseen_before = unseen
        error = saving.exception()
        if isinstance(error, CollectiveInRescue):
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            raise SaveFailed(_entered(str(error), reversed(frames)))
        if error is not None:
            raise SaveFailed(f"it raised {error_text.describe(error)}")
        result = saving.result()
        return os.fsdecode(result) if isinstance(result, (str, os.PathLike)) else ""

    def has_written(self, returned: str) -> bool:
        # A path that the function returns counts if it is new, or cannot be looked at from here.
        if self._has_saved_natively or "://" in returned or any(map(os.path.exists, self._files.copy())):
            return True
        with debug.ignoring(OSError, ValueError):
            return any(os.stat(path).st_mtime > self._began_on - saves.CLOCK_SLACK for path in _files_at(returned))
        return False

    def on_write(self, path: str) -> None:
        if self._is_on_saving_thread() and saves.may_hold_state(os.path.abspath(path)):
            self._files.add(os.path.abspath(path))

    def on_tensorflow_save(self) -> None:
        self._has_saved_natively |= self._is_on_saving_thread()

    def _is_on_saving_thread(self) -> bool:
        """Returns whether this is is the function's own, or one that it may have started."""
        if threading.get_ident() == self._ident:
            return True
        thread = threading.current_thread()
        is_known = thread in self._earlier_threads or thread.name.startswith(threads.NAME_PREFIX)
        return not is_known and not threads.is_foreign(thread)

    def _unseen_collective(self) -> str:
        # mpi4py and DTensor pass through no hook, so only the stack shows that the function waits in them.
        frames = list(threads.outwards(threads.innermost_frames().get(self._ident or 0)))
        call = mpi_calls.mpi_call_in(frames[0]) if frames else ""
        if any(frame.f_code.co_filename.endswith("distributed/_functional_collectives.py") for frame in frames):
            call = "a collective of DTensor"
        return _entered(call, frames) if call else ""


def _files_at(path: str) -> list[str]:
    """Returns the files with this prefix, and those in this folder and its subfolders that are no logs."""
    if not path:
        return []
    inside = glob.glob(glob.escape(path) + "/*") + glob.glob(glob.escape(path) + "/*/*")
    kept = [found for found in inside if saves.may_hold_state(os.path.basename(found))]
    return list(filter(os.path.isfile, glob.glob(glob.escape(path) + "*") + kept))


def _entered(collective: str, innermost_first: Iterable[FrameType]) -> str:
    callers = (at for at in innermost_first if not str(at.f_globals.get("__name__")).startswith(_COLLECTIVE_MODULES))
    code = next((frame.f_code for frame in callers), None)
    place = f" from {code.co_name} in {shorten(os.path.basename(code.co_filename), 80)}" if code else ""
    return f"the function called {collective}{place}, which needs other ranks, but it runs on one rank alone"
