"""`rescue`: saves a healthy rank's work at the verdict, and never takes half a step for a whole one."""

from __future__ import annotations

import time
from functools import partial
from typing import Callable, NamedTuple

from hvdsafe.adapters.tensorflow import tf_step_count
from hvdsafe.adapters.torch import torch_collectives, torch_state
from hvdsafe.errors import OptionError
from hvdsafe.launchers import launcher
from hvdsafe.model.evidence import RescueAttempt, RescueOutcome
from hvdsafe.model.messages import Save
from hvdsafe.record import layout, position
from hvdsafe.record.layout import Activity
from hvdsafe.record.position import Stage
from hvdsafe.record.writer import recorder
from hvdsafe.rescuing.gate import gate, may_update
from hvdsafe.rescuing.saving import SaveFailed, Saving
from hvdsafe.rescuing.step_points import StepFollower
from hvdsafe.util import threads, values
from hvdsafe.util.functions import takes_an_argument
from hvdsafe.util.text import shorten

_SETTLING = 0.3  # a collective that has lasted this long at the verdict will not finish
_COUNT_LIMIT = 0.8
_IN_THE_STEP = "all ranks were inside a compiled step, which may have applied some of its gradients"
_MOVING = (
    "it was in the program's own code or in a call of mpi4py, where an update may be under way; "
    "hvdsafe.step() and then hvdsafe.barrier() after each update would give it a place to wait"
)
_SHARDED = "the program has sharded state ({}), of which one rank holds only a part"
_MOVED = "a step finished while it was saving"


class Rescue(NamedTuple):
    """What the function of `rescue` is told. The first four are those of an `Abort`."""

    cause: str
    culprits: tuple[int, ...]
    summary: str
    report: str | None
    step: int  # the global_step of `step()`, or how often that was called, or else the number in `position`
    is_whole_step: bool  # or else some of an update may have been applied
    is_in_step: bool  # a compiled step has begun, so what it changes before its allreduce may be one step ahead
    position: str = ""  # as in the report, such as "epoch 3, step 50"


class _Registered(NamedTuple):
    save: Callable[..., object]
    seconds: float
    steps: StepFollower


_registered: list[_Registered] = []


def rescue(save: Callable[..., object], *, timeout: object = "5m") -> Callable[..., object]:
    """Runs `save` on a thread of one healthy rank before the job is ended. A later call replaces the function.

    Args:
        save: Takes no argument, or one: a `Rescue`. Without one, it is skipped unless the step is shown to be whole.
            If it returns a path, the report gives that.
        timeout: How long it may take on one rank. Up to three ranks are tried.

    Raises UsageError for a ready saver whose state is sharded.
    """
    if not callable(save):
        raise TypeError(f"rescue needs something to call, not {type(save).__name__}.")
    try:
        seconds = values.limited_seconds(timeout)
    except ValueError as error:
        raise OptionError(f"Bad value {timeout!r} for timeout: {error}") from None
    shards = "" if _registered else torch_state.shards_in_process()  # some programs register anew in every step
    if shards:
        getattr(save, "refuse_shards", bool)()
        launcher.warn_once(f"rescue will not count on what it saves, because {_SHARDED.format(shards)}.")
    steps = _registered[0].steps if _registered else StepFollower()
    _registered[:] = [_Registered(save, seconds, steps)]
    gate.observe = steps.note
    gate.before_compiled_step[:] = filter(None, [getattr(save, "before_compiled_step", None)])
    recorder.observer = gate
    recorder.note_facts(rescue_seconds=seconds)
    return save


def time_limit() -> float:
    """Returns 0 if there is no function."""
    return _registered[0].seconds if _registered else 0.0


def attempt(order: Save) -> RescueAttempt:
    save, seconds, steps = _registered[0]
    doubt, blocked_in = _await_standstill(order)
    gate.freeze()
    shards = torch_state.shards_in_process()
    doubt = _SHARDED.format(shards) if shards else doubt or steps.doubt()
    if doubt and not takes_an_argument(save):
        return RescueAttempt(RescueOutcome.SKIPPED, doubt)
    step, words = _position(blocked_in)
    is_in_step = blocked_in is not None and may_update(blocked_in)
    told = Rescue(order.cause, order.culprits, order.summary, order.report, step, not doubt, is_in_step, words)
    saving, began_at = Saving(), time.monotonic()
    try:
        path = saving.run(partial(save, told) if takes_an_argument(save) else save, seconds)
    except SaveFailed as failure:
        return RescueAttempt(RescueOutcome.FAILED, str(failure))
    took = round(time.monotonic() - began_at, 3)
    doubt = doubt or (_MOVED if gate.has_moved_since_freeze else "")
    if not saving.has_written(path):
        return RescueAttempt(RescueOutcome.SKIPPED if doubt else RescueOutcome.UNCONFIRMED, doubt, seconds=took)
    if not words:  # only now, since a ready saver takes back what the unfinished step has counted
        words = threads.run_within("step", _COUNT_LIMIT, tf_step_count.read) or ""
        step = int(words.split()[-1]) if words else step
    outcome = RescueOutcome.HALF_STEP if doubt else RescueOutcome.SAVED
    return RescueAttempt(outcome, doubt, step, shorten(path, 400), took, words)


def _position(blocked_in: Activity | None) -> tuple[int, str]:
    """Returns the step as a number and in the report's words, which are empty if only calls have been counted."""
    header, slot = recorder.header, recorder.training_slot
    marked, own = 0 if header[layout.GIVEN_STEP] else header[layout.STEPS], position.read(header)
    if own.stage is Stage.BACKWARD and blocked_in is torch_collectives.DDP_BACKWARD:
        own = own._replace(step=own.step - 1)  # that pass has not finished
    words = own.in_words(recorder.total(layout.REDUCTIONS))
    if words or marked:
        return marked or own.step, words or f"step {marked}"
    counters = (layout.LOCAL_CALLS, layout.COLLECTIVES, layout.REDUCTIONS)
    return sum(slot.words[counter] for counter in counters) if slot else 0, ""


def _await_standstill(order: Save) -> tuple[str, Activity | None]:
    """Gives the doubt about this rank's variables, if any, and the collective that it has begun and not finished."""
    deadline = time.monotonic() + order.patience
    place, since = None, time.monotonic()
    while True:
        now, activity = time.monotonic(), _unfinished_collective()
        is_waiting = gate.is_holding or activity is not None
        if not is_waiting or place != (gate.finished, activity):
            place, since = (gate.finished, activity), now
        doubt = _doubt(order, activity) if is_waiting else _MOVING
        if (not doubt and now - since >= _SETTLING) or now >= deadline:
            return doubt, activity
        time.sleep(0.02)


def _unfinished_collective() -> Activity | None:
    current = recorder.training_slot.current
    return gate.failed_in or (current if current.traits & layout.COLLECTIVE else None)


def _doubt(order: Save, activity: Activity | None) -> str:
    if activity is None or not may_update(activity):
        return ""
    # No gradient of a step is reduced until every rank has begun it and has its input.
    own = recorder.training_slot.words[layout.REDUCTIONS]
    has_no_input = own >= order.starved_after and not activity.traits & layout.LOOPS
    return "" if own >= order.absent_after or has_no_input else _IN_THE_STEP
