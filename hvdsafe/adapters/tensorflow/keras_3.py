"""Warns of Keras 3, under which Horovod's optimizer silently averages nothing."""

from __future__ import annotations

import importlib
import sys
from typing import Any, Callable

from hvdsafe.adapters import hooks

PROBLEM = "under Keras 3, Horovod's DistributedOptimizer averages no gradients, so each rank trains a model of its own"
REMEDY = (
    "Use Keras 2: pip install tf-keras, set TF_USE_LEGACY_KERAS=1 on all ranks, and use tf.keras in place of keras."
)


def _is_loaded() -> bool:
    return str(getattr(sys.modules.get("keras"), "__version__", "")).startswith("3.")


def is_keras_3(kind: type) -> bool:
    """Returns whether this class comes from Keras 3, or derives from one that does."""
    return _is_loaded() and any(base.__module__.startswith("keras.") for base in kind.__mro__)


def is_the_default() -> bool:
    return is_keras_3(importlib.import_module("tensorflow").keras.Model)


def warn_on_use(warn: Callable[[], None]) -> None:
    """Calls `warn` now if Horovod's Keras support has been imported for Keras 3, or when it is given its optimizer."""
    tensorflow_version = tuple(map(int, sys.modules["tensorflow"].__version__.split(".")[:2]))
    if tensorflow_version < (2, 16) and not _is_loaded():
        return  # what follows would import Keras, which takes a while
    has_keras_support = "horovod.tensorflow.keras" in sys.modules or "horovod.keras" in sys.modules
    if has_keras_support and is_the_default():
        warn()
    home: Any = importlib.import_module("horovod._keras")
    original = home.create_distributed_optimizer

    def create(*arguments: Any, **keywords: Any) -> Any:
        if any(is_keras_3(type(given)) for given in (*arguments, *keywords.values())):
            warn()
        return original(*arguments, **keywords)

    if not hooks.is_hooked(original):
        home.create_distributed_optimizer = hooks.mark(create, original)
