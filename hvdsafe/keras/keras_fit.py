"""Keras's own `fit` and `evaluate`, on shards of uneven and unknown length."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, Callable

import tensorflow as tf

from hvdsafe.errors import OptionError
from hvdsafe.keras.keras_epochs import AgreedEpochs
from hvdsafe.keras.keras_shards import Shard, data_adapter, is_array
from hvdsafe.keras.keras_steps import replaced

_LOADING = ("max_queue_size", "workers", "use_multiprocessing")
_OWN_DEFAULTS = {"verbose": 0, "return_dict": True}


def fit(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], until: str, filler: Any) -> Any:
    given = _by_name(tf.keras.Model.fit, model, arguments, keywords)
    (x, y, sample_weight), held_out = _split(model, given)
    settings = ("batch_size", "steps_per_epoch", "initial_epoch", "epochs", "shuffle", "class_weight", *_LOADING)
    shard = Shard(x, y=y, sample_weight=sample_weight, model=model, **{key: given[key] for key in settings})
    training, validation = AgreedEpochs(model, shard, until, filler, trains=True), None
    if held_out is not None:
        batch_size = given["validation_batch_size"] or given["batch_size"]
        held_out_shard = _test_shard(model, held_out, batch_size, given["validation_steps"], given)
        validation = AgreedEpochs(model, held_out_shard, "longest", filler, trains=False)
    callbacks = _Callbacks(model, given, training, validation)
    passed_on = {key: given[key] for key in ("batch_size", "epochs", "initial_epoch", "validation_freq")}
    with _driven_by(model, train=training, test=validation):
        history = tf.keras.Model.fit(model, training, validation_data=validation, callbacks=callbacks, **passed_on)
    history.epoch_of_ranks = training.iteration.epoch
    return history


def evaluate(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], until: str, filler: Any) -> Any:
    given = _by_name(tf.keras.Model.evaluate, model, arguments, keywords)
    if given["kwargs"]:
        raise TypeError(f"evaluate() got unexpected arguments: {', '.join(given['kwargs'])}")
    data = (given["x"], given["y"], given["sample_weight"])
    shard = _test_shard(model, data, given["batch_size"], given["steps"], given)
    testing = AgreedEpochs(model, shard, until, filler, trains=False)
    callbacks = _Callbacks(model, given, None, testing)
    with _driven_by(model, train=None, test=testing):
        return tf.keras.Model.evaluate(model, testing, callbacks=callbacks, return_dict=given["return_dict"])


def _by_name(method: Any, model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(method).bind(model, *arguments, **keywords)
    own_defaults = {name: value for name, value in _OWN_DEFAULTS.items() if name not in bound.arguments}
    bound.apply_defaults()
    return {**bound.arguments, **own_defaults}


def _split(model: Any, given: dict[str, Any]) -> tuple[Any, Any]:
    """Returns (x, y, sample_weight) for training, and the same or None for validation."""
    data, held_out = (given["x"], given["y"], given["sample_weight"]), given["validation_data"]
    if held_out is None:
        share = given["validation_split"]
        return data_adapter.train_validation_split(data, validation_split=share) if share else (data, None)
    if not isinstance(held_out, (list, tuple)) or (given["y"] is None and _holds_batches(model, held_out)):
        return data, (held_out, None, None)
    if not 1 <= len(held_out) <= 3:
        raise OptionError("validation_data must be (x, y), (x, y, sample_weight) or a dataset.")
    return data, data_adapter.unpack_x_y_sample_weight(held_out)


def _holds_batches(model: Any, items: list[Any] | tuple[Any, ...]) -> bool:
    # Or else it is (x, y) or (x, y, sample_weight). A batch without targets is of no use to a compiled loss.
    is_bare = any(is_array(item) or isinstance(item, dict) for item in items)
    return not (len(items) in (2, 3) and is_bare and (isinstance(items, tuple) or model.loss))


def _test_shard(model: Any, data: Any, batch_size: int | None, steps: int | None, given: dict[str, Any]) -> Shard:
    x, y, sample_weight = data
    return Shard(
        x,
        y=y,
        sample_weight=sample_weight,
        batch_size=batch_size,
        steps_per_epoch=steps,
        initial_epoch=0,
        epochs=1,
        model=model,
        **{key: given[key] for key in _LOADING},
    )


class _Callbacks(tf.keras.callbacks.CallbackList):  # type: ignore[misc]
    def __init__(self, model: Any, given: Any, training: AgreedEpochs | None, testing: AgreedEpochs | None) -> None:
        self._training = training
        self._all_epochs = [epochs for epochs in (training, testing) if epochs is not None]
        verbose = 1 if given["verbose"] == "auto" else given["verbose"]
        super().__init__(
            getattr(given["callbacks"], "callbacks", given["callbacks"]),
            add_history=training is not None,
            add_progbar=verbose != 0,
            model=model,
            verbose=verbose,
            epochs=given.get("epochs", 1),
            steps=self._all_epochs[0].inferred_steps,
        )

    def _call_batch_hook(self, *arguments: Any, **keywords: Any) -> None:
        if not any(epochs.is_empty_step for epochs in self._all_epochs):
            super()._call_batch_hook(*arguments, **keywords)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self._training is not None:
            self._training.agree_on_stopping()

    def on_train_end(self, logs: Any = None) -> None:
        with contextlib.ExitStack() as undo:
            if self._training is not None and self._training.is_pre_empted:
                # Keras takes this for the end of training, and the next job would start from scratch.
                for callback in self.callbacks:
                    if isinstance(callback, tf.keras.callbacks.BackupAndRestore):
                        undo.enter_context(replaced(callback, delete_checkpoint=False))
            super().on_train_end(logs)


@contextlib.contextmanager
def _driven_by(model: Any, train: AgreedEpochs | None, test: AgreedEpochs | None) -> Iterator[None]:
    # What a callback does with the model and other data, perhaps on one rank alone, stays plain Keras.
    get_data_handler, own_evaluate = data_adapter.get_data_handler, model.evaluate

    def choose_handler(*arguments: Any, **keywords: Any) -> Any:
        x = keywords.get("x")
        return x if isinstance(x, AgreedEpochs) else get_data_handler(*arguments, **keywords)

    def choose_evaluate(*arguments: Any, **keywords: Any) -> Any:
        # A subclass's own `evaluate` could do nothing with our stand-in for the data.
        if isinstance(keywords.get("x"), AgreedEpochs):
            return tf.keras.Model.evaluate(model, *arguments, **keywords)
        return own_evaluate(*arguments, **keywords)

    with contextlib.ExitStack() as undo:
        undo.enter_context(replaced(data_adapter, get_data_handler=choose_handler))
        undo.enter_context(replaced(model, _eval_data_handler=None, evaluate=choose_evaluate))
        # Keras would read the metrics again, and so undo the NaN of an epoch without data.
        undo.enter_context(replaced(model, _validate_and_get_metrics_result=lambda logs: logs))
        for mode, epochs in (("train", train), ("test", test)):
            if epochs is not None:
                undo.enter_context(_dispatching(model, mode, epochs))
        yield


class _Dispatch:
    """The model's train or test function for the time being."""

    def __init__(self, plain: Callable[[Any], Any]) -> None:
        self.plain = plain

    def __call__(self, iterator: Any) -> Any:
        return iterator.run_execution() if isinstance(iterator, AgreedEpochs) else self.plain(iterator)


@contextlib.contextmanager
def _dispatching(model: Any, mode: str, epochs: AgreedEpochs) -> Iterator[None]:
    name, maker_name = f"{mode}_function", f"make_{mode}_function"
    make_plain = getattr(model, maker_name)
    keras_maker = getattr(type(model), maker_name).__get__(model)

    def make(force: bool = False) -> Any:
        """Callbacks call this too, such as after they have unfrozen a layer."""
        is_new = force or not isinstance(getattr(model, name), _Dispatch)
        if is_new:
            vars(model)[name] = _Dispatch(make_plain(force=True) if force else make_plain())
        if is_new or epochs.step.function is None:
            epochs.step.build(keras_maker)
            if mode == "train":
                vars(model)["train_tf_function"] = epochs.step.function  # TensorBoard draws its graph
        return getattr(model, name)

    try:
        with replaced(model, **{maker_name: make}):
            yield
    finally:
        function = getattr(model, name)
        # An outer fit, whose callback has called evaluate, wraps it again when it needs it.
        vars(model)[name] = function.plain if isinstance(function, _Dispatch) else function
        if mode == "train":
            vars(model)["train_tf_function"] = None if model.run_eagerly else vars(model)[name]
