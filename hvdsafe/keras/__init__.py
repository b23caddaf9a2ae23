"""Keras's `fit` and `evaluate` for shards of uneven and unknown length. Importing this imports TensorFlow."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from hvdsafe.adapters.tensorflow.keras_3 import is_keras_3
from hvdsafe.errors import UsageError

__all__ = ["evaluate", "fit"]


def fit(
    model: Any, batches: Any = None, *arguments: Any, until: str = "shortest", filler: Any = None, **keywords: Any
) -> Any:
    """Runs `model.fit` on this rank's shard. All ranks take the same steps, stop together and get the same History.

    Args:
        model: A compiled Keras model.
        batches: What `model.fit` calls `x`, and may be given under that name. Any iterable of batches will do too.
        until: "shortest" ends an epoch when the first rank runs out of data, and "longest" when the last one does.
        filler: For "longest", a batch for a rank that has none at all. By default it is made of zeros.
        arguments, keywords: All others of `model.fit`. Only `verbose` has another default, which is 0.
    """
    _check(model)
    from hvdsafe.keras import keras_fit

    return keras_fit.fit(model, _positional(batches, arguments), keywords, until, filler)


def evaluate(
    model: Any, batches: Any = None, *arguments: Any, until: str = "longest", filler: Any = None, **keywords: Any
) -> Any:
    """Runs `model.evaluate` over the shards of all ranks.

    The arguments are as for `fit`, followed by those of `model.evaluate`. `return_dict` is true by default.
    """
    _check(model)
    from hvdsafe.keras import keras_fit

    return keras_fit.evaluate(model, _positional(batches, arguments), keywords, until, filler)


def _positional(batches: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return () if batches is None and not arguments else (batches, *arguments)


def _check(model: Any) -> None:
    if not hasattr(model, "get_metrics_result") or is_keras_3(type(model)):
        raise UsageError(
            "hvdsafe.keras needs Keras 2.11 or a later Keras 2. With others, loop over hvdsafe.iterate(batches)."
        )
    if getattr(model, "optimizer", None) is None or not tf.executing_eagerly():
        raise UsageError("hvdsafe.keras needs a compiled model, and eager execution enabled as it is by default.")
