"""Follows the epoch and step that Keras, RETURNN or PyTorch's optimizer count, for reports."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from hvdsafe.adapters import late_hooks
from hvdsafe.adapters.late_hooks import Place
from hvdsafe.adapters.returnn import returnn_errors
from hvdsafe.adapters.tensorflow import tf_pauses, tf_step_count
from hvdsafe.model.state import Loop
from hvdsafe.record import layout
from hvdsafe.record.position import Stage
from hvdsafe.record.writer import recorder

_KERAS = ("tensorflow.python.keras.callbacks", "keras.callbacks", "keras.src.callbacks", "tf_keras.src.callbacks")
_optimizer_steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_BACKWARD, _WITHOUT_TOOLKIT = int(Stage.BACKWARD), (int(Stage.UNKNOWN), int(Stage.BACKWARD))  # quick to look up
_marks_passed = 0
_is_fitting = False


def count_backward_pass() -> None:
    """Counts a step under torch.distributed. A hook on its optimizers would keep torch.compile from compiling them."""
    header = recorder.header
    if header[layout.STAGE] in _WITHOUT_TOOLKIT:
        header[layout.STAGE] = _BACKWARD
        header[layout.OWN_STEP] += 1
        header[layout.OWN_STEPS_SEEN] += 1


def marks_passed() -> int:
    """Returns how often Keras or RETURNN has been seen between two steps."""
    return _marks_passed


def _note(stage: Stage, step: int = 0, epoch: int | None = None) -> None:
    global _marks_passed
    _marks_passed += stage is not Stage.OPTIMIZER  # a step may have several optimizers
    header = recorder.header
    if step != header[layout.OWN_STEP]:
        header[layout.OWN_STEPS_SEEN] += 1
    header[layout.STAGE], header[layout.OWN_STEP] = stage, step
    if epoch is not None:
        header[layout.EPOCH] = epoch


def _note_loop(loop: Loop) -> None:
    if recorder.facts.loop is not loop:
        recorder.note_facts(loop=loop)


# These take the arguments of the framework's function, under the same names.


def _keras_epoch(callbacks: Any, epoch: int, *_: Any, **__: Any) -> None:
    global _is_fitting
    _is_fitting = True
    _note_loop(Loop.FIT)
    _note(Stage.BETWEEN_STEPS, epoch=epoch + 1)  # as its progress bar counts


def _keras_train_batch(callbacks: Any, batch: int, *_: Any, **__: Any) -> None:
    _note(Stage.TRAINING, batch)


def _keras_test_batch(callbacks: Any, batch: int, *_: Any, **__: Any) -> None:
    _note(Stage.EVALUATION, batch)


def _keras_batch_in_graph_mode(callbacks: Any, mode: str, hook: str, batch: int, *_: Any, **__: Any) -> None:
    if hook == "begin" and mode != "predict":
        _note(Stage.TRAINING if mode == "train" else Stage.EVALUATION, batch)


def _leave_steps(*_: Any, **__: Any) -> None:
    _note(Stage.BETWEEN_STEPS)


def _keras_test_end(*_: Any, **__: Any) -> None:
    if _is_fitting:
        _leave_steps()
    else:
        _keras_train_end()


def _keras_train_end(*_: Any, **__: Any) -> None:
    global _is_fitting
    _is_fitting = False
    _note(Stage.AFTER_FIT)
    recorder.header[layout.OWN_STEP] = recorder.total(layout.REDUCTIONS)


def _returnn_run(runner: Any, *_: Any, **__: Any) -> None:
    _note_loop(Loop.CONFIGURED)
    _note(Stage.TRAINING if runner._should_train else Stage.EVALUATION, 0, runner.engine.epoch or 0)


def _returnn_run_done(runner: Any, *_: Any, **__: Any) -> None:
    if runner.run_exception is None:  # or else the step in which it has failed stays
        _leave_steps()
    returnn_errors.note_end_of_run(runner)


def _returnn_step_done(runner: Any, report_prefix: str, step: int, *_: Any, **__: Any) -> None:
    _note(Stage.TRAINING if runner._should_train else Stage.EVALUATION, step + 1)


def _torch_step_done(optimizer: Any, *_: Any, **__: Any) -> None:
    count = _optimizer_steps[optimizer] + 1 if optimizer in _optimizer_steps else _count_in_state(optimizer)
    _optimizer_steps[optimizer] = count
    _note(Stage.OPTIMIZER, count)


def _returnn_torch_trains(engine: Any) -> None:
    _note_loop(Loop.CONFIGURED)
    _note(Stage.TRAINING, 0, engine.epoch or 0)


def _returnn_torch_evaluates(engine: Any, **_: Any) -> None:
    _note(Stage.EVALUATION, 0, engine.epoch or 0)


def _returnn_torch_step_done(report_prefix: str, step: int, *_: Any, **__: Any) -> None:
    _note(Stage(recorder.header[layout.STAGE]), step + 1)


def _count_in_state(optimizer: Any) -> int:
    # Adam and its kin bring their count back from a checkpoint. Reading one on the GPU would wait for that.
    state: dict[str, Any] = next(iter(optimizer.state.values()), {})
    count = state.get("step", 1)
    is_on_cpu = not hasattr(count, "device") or count.device.type == "cpu"
    return int(count) if is_on_cpu else 1


def _keras_places(module: str) -> list[Place]:
    return [
        Place(module, "CallbackList", "on_epoch_begin", before=_keras_epoch),
        Place(module, "CallbackList", "on_train_batch_begin", before=_keras_train_batch),
        Place(module, "CallbackList", "on_test_batch_begin", before=_keras_test_batch),
        Place(module, "CallbackList", "_call_batch_hook", before=_keras_batch_in_graph_mode),
        Place(module, "CallbackList", "on_test_end", before=_keras_test_end),
        Place(module, "CallbackList", "on_epoch_end", before=_keras_epoch),
        Place(module, "CallbackList", "on_train_end", after=_keras_train_end),
    ]


@functools.lru_cache(maxsize=None)
def follow() -> None:
    late_hooks.install(
        [
            *(place for module in _KERAS for place in _keras_places(module)),
            Place("returnn.tf.engine", "Runner", "run", before=_returnn_run, after=_returnn_run_done),
            Place("returnn.tf.engine", "Runner", "_print_process", after=_returnn_step_done),
            Place("returnn.torch.engine", "Engine", "train_epoch", before=_returnn_torch_trains, after=_leave_steps),
            Place("returnn.torch.engine", "Engine", "eval_model", before=_returnn_torch_evaluates, after=_leave_steps),
            Place("returnn.torch.engine", "", "_print_process", after=_returnn_torch_step_done),
            Place("horovod.torch.optimizer", "_DistributedOptimizer", "step", after=_torch_step_done),
            *tf_step_count.PLACES,
            *tf_pauses.PLACES,
        ]
    )
