"""Hugging Face's Trainer: follows its step and epoch, and has it save and stop at the stop signal."""

from __future__ import annotations

from typing import Any

from hvdsafe.adapters import own_count
from hvdsafe.adapters.late_hooks import Place
from hvdsafe.adapters.own_count import Counter
from hvdsafe.model.state import Loop
from hvdsafe.record.position import Stage
from hvdsafe.votes import preemption
from hvdsafe.votes.stop_request import stop_request

_is_training = _is_stopping = False

# These take the arguments of `call_event`, under the same names.


def _before_callbacks(handler: Any, event: str, args: Any, state: Any, *_: Any, **__: Any) -> None:
    global _is_training
    if event == "on_train_begin":
        _is_training = True
        own_count.note_loop(Loop.TRAINER)
    if _is_training:
        own_count.note(Counter.LOOP, Stage.GLOBAL, state.global_step, state.epoch)
    if event == "on_train_end":
        _is_training = False
        own_count.let_go(Counter.LOOP)


def _after_callbacks(handler: Any, event: str, args: Any, state: Any, control: Any, **_: Any) -> None:
    global _is_stopping
    if event == "on_train_begin":
        stop_request.has_toolkit = True
    if event == "on_step_end" and preemption.is_agreed() and state.global_step < state.max_steps:
        control.should_save = _is_stopping = True
    # Not through should_training_stop, after which Trainer may delete every checkpoint but the best.
    if event == "on_save" and _is_stopping:
        preemption.leave()


PLACES = [Place("transformers.trainer_callback", "CallbackHandler", "call_event", _before_callbacks, _after_callbacks)]
