"""Follows the epoch and step of Keras's `fit` and `evaluate`."""

from __future__ import annotations

from typing import Any

from hvdsafe.adapters import own_count
from hvdsafe.adapters.late_hooks import Place
from hvdsafe.model.state import Loop
from hvdsafe.record import layout
from hvdsafe.record.position import Stage
from hvdsafe.record.writer import recorder

_MODULES = ("tensorflow.python.keras.callbacks", "keras.callbacks", "keras.src.callbacks", "tf_keras.src.callbacks")
_is_fitting = False

# These take the arguments of Keras's function, under the same names.


def _epoch(callbacks: Any, epoch: int, *_: Any, **__: Any) -> None:
    global _is_fitting
    _is_fitting = True
    own_count.note_loop(Loop.FIT)
    own_count.note_mark(Stage.BETWEEN_STEPS, epoch=epoch + 1)  # as its progress bar counts


def _train_batch(callbacks: Any, batch: int, *_: Any, **__: Any) -> None:
    own_count.note_mark(Stage.TRAINING, batch)


def _test_batch(callbacks: Any, batch: int, *_: Any, **__: Any) -> None:
    own_count.note_mark(Stage.EVALUATION, batch)


def _batch_in_graph_mode(callbacks: Any, mode: str, hook: str, batch: int, *_: Any, **__: Any) -> None:
    if hook == "begin" and mode != "predict":
        own_count.note_mark(Stage.TRAINING if mode == "train" else Stage.EVALUATION, batch)


def _test_end(*_: Any, **__: Any) -> None:
    if _is_fitting:
        own_count.note_mark(Stage.BETWEEN_STEPS)
    else:
        _train_end()


def _train_end(*_: Any, **__: Any) -> None:
    global _is_fitting
    _is_fitting = False
    own_count.note_mark(Stage.AFTER_FIT)
    recorder.header[layout.OWN_STEP] = recorder.total(layout.REDUCTIONS)
    own_count.let_go(own_count.Counter.LOOP)


PLACES = [
    place
    for module in _MODULES
    for place in (
        Place(module, "CallbackList", "on_epoch_begin", before=_epoch),
        Place(module, "CallbackList", "on_train_batch_begin", before=_train_batch),
        Place(module, "CallbackList", "on_test_batch_begin", before=_test_batch),
        Place(module, "CallbackList", "_call_batch_hook", before=_batch_in_graph_mode),
        Place(module, "CallbackList", "on_test_end", before=_test_end),
        Place(module, "CallbackList", "on_epoch_end", before=_epoch),
        Place(module, "CallbackList", "on_train_end", after=_train_end),
    )
]
