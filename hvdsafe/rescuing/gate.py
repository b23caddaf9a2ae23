"""Holds a training thread before its next collective while another thread saves, and keeps that one out of any.

It observes the record only in a program that has called `rescue`.
"""

from __future__ import annotations

import threading
import time
from typing import Any, Callable

from hvdsafe.errors import UsageError
from hvdsafe.model.state import Doing
from hvdsafe.record import layout
from hvdsafe.record.layout import Activity
from hvdsafe.record.writer import CallObserver, Slot, recorder
from hvdsafe.util import debug, threads


class CollectiveInRescue(UsageError):
    """Its text is the name of the collective."""


def may_update(activity: Activity) -> bool:
    """Returns whether it is a compiled step, which applies each gradient as soon as that one has been reduced."""
    return activity.doing is Doing.CALL and not activity.traits & layout.CHANGES_NO_VARIABLE


class Gate(CallObserver):
    def __init__(self) -> None:
        # Gets the training thread's collectives and compiled updates, each with the arguments of its call.
        self.observe: Callable[[Activity, tuple[Any, ...]], None] = lambda *_: None
        self.before_compiled_step: list[Callable[[], None]] = []
        self.is_on_saving_thread: Callable[[], bool] = bool
        self.reset()

    def reset(self) -> None:
        self.is_holding = False
        self.failed_in: Activity | None = None  # the last collective, if it raised an error
        self.finished = 0
        self._frozen_at: int | None = None
        self._closed_until = 0.0

    def close(self, seconds: float) -> None:
        self._closed_until = time.monotonic() + seconds

    def freeze(self) -> None:
        """Keeps the weights as they are.

        From now on the thread is held as it leaves a collective too, but a compiled step cannot be stopped.
        """
        self._frozen_at = self.finished

    @property
    def has_moved_since_freeze(self) -> bool:
        return self._frozen_at not in (None, self.finished)

    def note_submission(self, collective: str) -> None:
        if self.is_on_saving_thread():  # it might pair up with what the other ranks wait for
            raise CollectiveInRescue(collective)

    def note_entry(self, slot: Slot, activity: Activity, arguments: tuple[Any, ...] = ()) -> None:
        if slot.current.traits & layout.COLLECTIVE:
            return
        if not activity.traits & layout.COLLECTIVE:
            if slot is recorder.training_slot and activity.traits & layout.NATIVE and may_update(activity):
                self.observe(activity, arguments)
            return
        # A compiled call that could not be read passes for a collective, and may be the save itself.
        if activity.doing is not Doing.CALL or activity.traits & (layout.REDUCES | layout.BROADCASTS):
            self.note_submission(activity.name)
        if slot is not recorder.training_slot and not self._takes_over(activity):
            return
        recorder.training_slot = slot
        self.observe(activity, arguments)
        self._hold()
        if may_update(activity):
            for note in self.before_compiled_step:
                with debug.ignoring(Exception):  # never at the cost of the step
                    note()

    def note_exit(self, slot: Slot, has_failed: bool) -> None:
        activity = slot.current
        if slot is not recorder.training_slot or not activity.traits & layout.COLLECTIVE:
            return
        if self._frozen_at is not None and not may_update(activity):
            self._hold()
        self.failed_in = activity if has_failed else None
        self.finished += not has_failed

    def _takes_over(self, activity: Activity) -> bool:
        # Training may move to another thread. One that only reduces metrics beside it is not the one to go by.
        if not activity.traits & layout.REDUCES or threading.current_thread().name.startswith(threads.NAME_PREFIX):
            return False
        return may_update(activity) or not recorder.training_slot.words[layout.REDUCTIONS]

    def _hold(self) -> None:
        while self._closed_until and time.monotonic() < self._closed_until:
            self.is_holding = True
            time.sleep(0.1)


gate = Gate()
