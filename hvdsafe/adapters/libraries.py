"""The hooks for the libraries that run, capture or count the program's steps. They wait for each library's import."""

from __future__ import annotations

import functools

from hvdsafe.adapters import late_hooks
from hvdsafe.adapters.returnn import returnn_loop, returnn_stop
from hvdsafe.adapters.tensorflow import keras_loop, tf_pauses, tf_step_count
from hvdsafe.adapters.torch import torch_graphs, torch_optimizers
from hvdsafe.adapters.trainers import deepspeed, hugging_face, lightning

_ADAPTERS = (
    keras_loop, tf_step_count, tf_pauses, torch_graphs, torch_optimizers, deepspeed, hugging_face, lightning,
    returnn_loop, returnn_stop,
)  # fmt: skip


@functools.lru_cache(maxsize=None)
def follow() -> None:
    late_hooks.install(place for adapter in _ADAPTERS for place in adapter.PLACES)
