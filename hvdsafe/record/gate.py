"""Holds a training thread before its next collective while another thread saves, and knows where in a step it is.

It is armed only in a program that has called `rescue`.
"""

from __future__ import annotations

import enum
import sys
import threading
import time
from types import FrameType
from typing import TYPE_CHECKING, Callable, NamedTuple

from hvdsafe.model.state import Doing
from hvdsafe.record import layout
from hvdsafe.record.layout import Activity
from hvdsafe.util import debug, threads

if TYPE_CHECKING:
    from hvdsafe.record.writer import Slot

_OPTIMIZER_MODULES = ("horovod.torch.optimizer", "horovod.torch")
_LIBRARIES = ("hvdsafe.", "horovod", "tensorflow", "torch")
_ALLREDUCES = ("allreduce", "allreduce_", "all_reduce")
_FIRST_BROADCAST_ROUNDS = 3  # one that comes again and again is no longer about the first weights


def may_update(activity: Activity) -> bool:
    """It is a compiled step, which applies each gradient as soon as that one has been reduced."""
    return activity.doing is Doing.CALL and not activity.traits & layout.CHANGES_NO_VARIABLE


class Risk(enum.Enum):
    """Why the variables may be unfit to save at a collective."""

    LOOSE_REDUCTIONS = (
        "it was between two of the program's own allreduces, and may have applied some gradients; "
        "hvdsafe.step() marks where a step ends"
    )
    ADASUM = "Horovod's Adasum optimizer was in the middle of its update"
    FIRST_BROADCASTS = "it was in one of the job's first broadcasts, and may not have had the root's weights"


class Gate:
    def __init__(self) -> None:
        self.is_armed = False
        self.before_compiled_step: list[Callable[[], None]] = []
        self.attach(None, lambda: 0)

    def attach(self, first: Slot | None, count_steps: Callable[[], int]) -> None:
        self.slot, self.ident = first, threading.get_ident()  # of the thread that trains
        self.is_holding = False
        self.failed_in: Activity | None = None  # the last collective, if it raised an error
        self.finished = 0
        self.risk: Risk | None = None  # at the collective that it is in, or is held before
        self._frozen_at: int | None = None
        self._count_steps = count_steps
        self._closed_until = 0.0
        self._loose_run: tuple[object, int] | None = None  # its first reduction, and the count of step() then
        self._broadcast_rounds: set[int] = set()  # each as the count of reductions before it

    def close(self, seconds: float) -> None:
        self._closed_until = time.monotonic() + seconds

    def freeze(self) -> None:
        """From now on the thread is held as it leaves a collective too, but a compiled step cannot be stopped."""
        self._frozen_at = self.finished

    @property
    def has_moved_since_freeze(self) -> bool:
        return self._frozen_at not in (None, self.finished)

    def note_entry(self, slot: Slot, activity: Activity) -> None:
        if not activity.traits & layout.COLLECTIVE or slot.current.traits & layout.COLLECTIVE:
            return
        if slot is not self.slot and not self._takes_over(activity):
            return
        self.slot, self.ident = slot, threading.get_ident()
        self.risk = self._risk_at(slot, activity)
        self._hold()
        if may_update(activity):
            for note in self.before_compiled_step:
                with debug.ignoring(Exception):  # never at the cost of the step
                    note()

    def note_exit(self, slot: Slot, has_failed: bool) -> None:
        activity = slot.current
        if slot is not self.slot or not activity.traits & layout.COLLECTIVE:
            return
        if self._frozen_at is not None and not may_update(activity):
            self._hold()
        self.failed_in = activity if has_failed else None
        self.finished += not has_failed

    def _takes_over(self, activity: Activity) -> bool:
        """Training may move to another thread. One that only reduces metrics beside it is not the one to go by."""
        if not activity.traits & layout.REDUCES or threading.current_thread().name.startswith(threads.NAME_PREFIX):
            return False
        return may_update(activity) or not (self.slot and self.slot.words[layout.REDUCTIONS])

    def _risk_at(self, slot: Slot, activity: Activity) -> Risk | None:
        if activity.traits & layout.REDUCES:
            return self._risk_at_reduction(activity)
        if activity.traits & layout.BROADCASTS and len(self._broadcast_rounds) <= _FIRST_BROADCAST_ROUNDS:
            self._broadcast_rounds.add(slot.words[layout.REDUCTIONS])
            return Risk.FIRST_BROADCASTS
        return None

    def _risk_at_reduction(self, activity: Activity) -> Risk | None:
        caller = _caller_of_reduction() if activity.doing is Doing.COLLECTIVE else None
        if caller is None or caller.optimizer_method:
            self._loose_run = None
            # The usual optimizer waits for all gradients in `synchronize`, before it applies any.
            return Risk.ADASUM if caller and caller.optimizer_method == "step" else None
        # A step begins after `step()` or, in a program without it, with the reduction that came first.
        identity, steps = (activity.name, caller.place, caller.shape), self._count_steps()
        if self._loose_run is None or (steps != self._loose_run[1] if steps else identity == self._loose_run[0]):
            self._loose_run = (identity, steps)
            return None
        return Risk.LOOSE_REDUCTIONS

    def _hold(self) -> None:
        while self._closed_until and time.monotonic() < self._closed_until:
            self.is_holding = True
            time.sleep(0.1)


class _Caller(NamedTuple):
    optimizer_method: str = ""  # of Horovod's optimizer for PyTorch
    place: object = None  # in the program
    shape: str = ""


def _caller_of_reduction() -> _Caller:
    frame: FrameType | None = sys._getframe()
    shape = ""
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module in _OPTIMIZER_MODULES:
            return _Caller(frame.f_code.co_name)
        if module.startswith(("horovod", "torch.distributed")) and frame.f_code.co_name in _ALLREDUCES:
            shape = str(getattr(frame.f_locals.get("tensor"), "shape", ""))
        elif not module.startswith(_LIBRARIES) and frame.f_code.co_filename != "<string>":  # TensorFlow's wrappers
            return _Caller("", (frame.f_code, frame.f_lasti), shape)
        frame = frame.f_back
    return _Caller()


gate = Gate()
