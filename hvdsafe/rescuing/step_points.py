"""Finds out what part a collective plays in a training step, for `diagnosis.whole_steps`. Only `rescue` needs it."""

from __future__ import annotations

import sys
import weakref
from functools import partial
from types import FrameType
from typing import Any, Callable

from hvdsafe.adapters import own_count
from hvdsafe.adapters.tensorflow import tf_writes
from hvdsafe.adapters.torch import torch_collectives, torch_state
from hvdsafe.model.state import Doing
from hvdsafe.record import layout
from hvdsafe.record.layout import Activity
from hvdsafe.record.writer import recorder
from hvdsafe.rescuing.gate import may_update
from hvdsafe.rescuing.whole_steps import Kind, Point, WholeSteps
from hvdsafe.util import debug, threads
from hvdsafe.votes.iteration import NEXT_BATCH_VOTE

_LIBRARIES = ("hvdsafe.", "horovod", "tensorflow", "torch")
_BARRIERS = ("barrier", "monitored_barrier")
_VOTES = {NEXT_BATCH_VOTE: Kind.NEXT_BATCH, "agree": Kind.AGREE}
_UNREAD = "hvdsafe could not tell what its last collective was for"


class StepFollower:
    """Runs on the thread that trains. Another thread may ask for `doubt` once that one stands still."""

    def __init__(self) -> None:
        self._steps = WholeSteps()
        self._marks = (recorder.header[layout.STEPS], own_count.marks_passed())
        self._exchange: object = None  # tells the waits of one exchange from those of the next
        self._doubt = _UNREAD
        self._examine: Callable[[], str] = str  # finds the doubts that are too costly to look for in every step

    def note(self, activity: Activity, arguments: tuple[Any, ...]) -> None:
        marks = (recorder.header[layout.STEPS], own_count.marks_passed())
        if marks != self._marks:
            self._marks = marks
            self._steps.pass_mark(is_step=marks[0] > 0)
        try:
            point = self._point_of(activity, arguments)
        except Exception as error:  # noqa: BLE001 - never at the cost of the step
            debug.ignored(error)
            point = Point(Kind.OTHER, activity.name)
        if point is not None:
            self._doubt = self._steps.reach(point)

    def doubt(self) -> str:
        """Returns why the step may not be whole at the last collective, or nothing."""
        with debug.ignoring(Exception):
            return self._doubt or self._examine()
        return _UNREAD

    def _point_of(self, activity: Activity, arguments: tuple[Any, ...]) -> Point | None:
        """Returns None for a further wait within the last exchange."""
        name, self._examine = activity.name, str
        if not activity.traits & layout.COLLECTIVE:
            return Point(Kind.LOCAL_UPDATE, name)
        if activity.doing is Doing.VOTE or name in _BARRIERS:
            return Point(_VOTES.get(name, Kind.PAUSE), name)
        if activity is torch_collectives.DDP_BACKWARD:
            models = torch_collectives.models_in_backward()
            self._examine = torch_state.watch_backward(models)
            return Point(Kind.EXCHANGE, name, (_stack(), *map(id, models)))
        if may_update(activity) and activity.traits & layout.REDUCES:
            self._examine = partial(tf_writes.doubt, tf_writes.reader_of(arguments))
            return Point(Kind.COMPILED_EXCHANGE, name, (_stack(), tf_writes.variables_in(arguments) or name))
        if name.startswith("Session.run") and not may_update(activity):
            return Point(Kind.PAUSE, name)  # in a Session, every change of a variable is seen
        return self._point_by_caller(name)

    def _point_by_caller(self, name: str) -> Point | None:
        for frame in threads.outwards(sys._getframe()):
            module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
            if module in ("horovod.torch.optimizer", "horovod.torch") and function == "synchronize":
                optimizer = frame.f_locals["self"]  # Adasum, which waits in the middle of its update, does so in step
                first_handle = next(iter(optimizer._handles.values()))[0]
                return self._exchange_point(name, (id(optimizer), first_handle), id(optimizer))
            if module == "horovod.tensorflow" and function == "gradient":
                return self._tape_point(name, frame)
            if module == "torch.nn.parallel.distributed" and function == "forward":
                return Point(Kind.BEFORE_EXCHANGE, name)
            if (module, function) == ("returnn.torch.engine", "train_epoch"):
                return Point(Kind.PAUSE, name)  # it asks whether all ranks have another batch
            if not module.startswith(_LIBRARIES) and frame.f_code.co_filename != "<string>":  # TensorFlow's wrappers
                break
        return Point(Kind.OTHER, name)

    def _tape_point(self, name: str, frame: FrameType) -> Point | None:
        # A persistent tape may give the gradients of one layer after another.
        sources = tuple(map(id, sys.modules["tensorflow"].nest.flatten(frame.f_locals["sources"])))
        return self._exchange_point(name, (weakref.ref(frame.f_locals["self"]), sources), sources)

    def _exchange_point(self, name: str, exchange: object, weights: object) -> Point | None:
        if exchange == self._exchange:
            return None
        self._exchange = exchange
        return Point(Kind.EXCHANGE, name, (_stack(), weights))


def _stack() -> tuple[tuple[int, int], ...]:
    """Returns the places of the program's own frames. Libraries take other paths in a first step."""
    return tuple(
        (id(frame.f_code), frame.f_lineno)
        for frame in threads.outwards(sys._getframe())
        if not str(frame.f_globals.get("__name__")).startswith(_LIBRARIES) and frame.f_code.co_filename != "<string>"
    )
