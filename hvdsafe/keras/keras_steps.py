"""Runs Keras's own train or test function on one batch at a time, with weights and fillers for uneven shards."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import tensorflow as tf
from tensorflow.python import pywrap_tfe

from hvdsafe.errors import UsageError
from hvdsafe.keras import keras_metrics

_ABSENT = object()


@contextlib.contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    # Past `setattr`, by which Keras would track the values as parts of the model.
    before = {name: vars(owner).get(name, _ABSENT) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = value


class _OneBatch(NamedTuple):
    """Keras's functions call next() on what they are given. A tuple passes through tf.function as its tensors."""

    batch: Any

    def __next__(self) -> Any:
        return self.batch


class Step:
    def __init__(self, model: Any, element_spec: Any, is_weighted: bool) -> None:
        self._model, self._element_spec = model, element_spec
        self.is_weighted = is_weighted
        self._weight, self._weight_variable = 1.0, tf.Variable(1.0, trainable=False) if is_weighted else None
        self._is_weighted: dict[int, bool] = {}  # by the id of each variable whose gradient was taken
        self._has_checked_metrics = False
        self.function: Any = None
        self._traced: Any = None  # the function's one graph, once it has run
        self._has_one_graph = False
        self._own_train_step: dict[str, Any] = {}

    def build(self, make_function: Callable[..., Any]) -> None:
        """`make_function` is the model's `make_train_function` or `make_test_function`."""
        cached = dict.fromkeys(("train_function", "test_function", "train_tf_function"))
        with replaced(self._model, _steps_per_execution=None, **cached):
            self.function = make_function()
        self._traced = None
        self._has_one_graph = self._element_spec is not None and hasattr(self.function, "python_function")
        if self._has_one_graph:
            # One trace for all shapes, as with Keras's iterator.
            self.function = tf.function(self.function.python_function, [_OneBatch(self._element_spec)])
        train_step = self._model.train_step
        if self.is_weighted and hasattr(train_step, "python_function"):
            # The program's own tf.function keeps its traces, which must neither lack our weight nor keep it.
            copy = tf.function(train_step.python_function, jit_compile=train_step._jit_compile)
            self._own_train_step = {"train_step": copy}

    def run(self, batch: Any, weight: float) -> dict[str, Any]:
        if self._has_checked_metrics:
            return self._run_weighted(batch, weight)
        with keras_metrics.checking(self._model):
            self._has_checked_metrics = True
            return self._run_weighted(batch, weight)

    def _run_weighted(self, batch: Any, weight: float) -> dict[str, Any]:
        if self._weight_variable is None:
            return self._call(batch)
        if weight != self._weight:
            self._weight = weight
            self._weight_variable.assign(weight)
        with self._weighting_gradients(), replaced(self._model, **self._own_train_step):
            logs = self._call(batch)
        if not self._is_weighted or not all(self._is_weighted.values()):
            raise UsageError(
                'until="longest" weights the gradients of a tf.GradientTape, and train_step was not seen to take all '
                'of them. Take them in train_step itself, outside the block of any other tape, or use until="shortest".'
            )
        return logs

    def _call(self, batch: Any) -> dict[str, Any]:
        tensors = tf.nest.flatten(batch)
        if self._traced is not None and all(isinstance(tensor, tf.Tensor) for tensor in tensors):
            # Skipping tf.function's look at the arguments saves about as much as the fetch and the vote cost.
            return dict(self._traced._call_flat(tensors, self._traced.captured_inputs))
        logs = dict(self.function(_OneBatch(batch)))
        if self._has_one_graph and self._traced is None:
            self._traced = self.function.get_concrete_function()
        return logs

    @contextlib.contextmanager
    def _weighting_gradients(self) -> Iterator[None]:
        # Every way to compute a loss ends in a tape, and Horovod averages only what that has returned.
        plain = tf.GradientTape.gradient

        def gradient(tape: Any, target: Any, sources: Any, *arguments: Any, **keywords: Any) -> Any:
            gradients = plain(tape, target, sources, *arguments, **keywords)
            with tape.stop_recording() if tape._recording else contextlib.nullcontext():
                is_final = pywrap_tfe.TFE_Py_TapeSetIsEmpty()  # or else they may become part of another tape's loss
                pairs = zip(tf.nest.flatten(sources), tf.nest.flatten(gradients))
                weighted = [self._weighted(source, found, is_final) for source, found in pairs]
            return tf.nest.pack_sequence_as(gradients, weighted)

        vars(gradient)["autograph_info__"] = None  # keeps AutoGraph from converting it
        tf.GradientTape.gradient = gradient
        try:
            yield
        finally:
            tf.GradientTape.gradient = plain

    def _weighted(self, source: Any, gradient: Any, is_final: bool) -> Any:
        if gradient is None or not isinstance(source, tf.Variable):
            return gradient
        self._is_weighted[id(source)] = is_final or self._is_weighted.get(id(source), False)
        if not is_final:
            return gradient
        weight = tf.cast(self._weight_variable, gradient.dtype)
        if isinstance(gradient, tf.IndexedSlices):
            values = tf.math.multiply_no_nan(gradient.values, weight)
            return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
        return tf.math.multiply_no_nan(gradient, weight)

    def run_filler(self, batch: Any) -> None:
        # A filler must count neither in the metrics nor in batch statistics. Other state, such as a counter of steps,
        # must advance as it does on the ranks that have data.
        model = self._model
        normalizing = [layer for layer in model._flatten_layers() if hasattr(layer, "moving_mean")]
        statistics = [variable for layer in normalizing for variable in layer.variables if not variable.trainable]
        saved = [(variable, tf.identity(variable)) for variable in [*_metric_variables(model), *statistics]]
        self.run(batch, weight=0.0)
        model.reset_metrics()  # for those that this very step has created
        for variable, value in saved:
            variable.assign(value)


def _metric_variables(model: Any) -> list[Any]:
    return [variable for metric in model.metrics for variable in metric.variables]
