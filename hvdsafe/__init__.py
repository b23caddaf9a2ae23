"""A hang watchdog for training. Call `hvdsafe.init()` in place of `hvd.init()`, or after `init_process_group()`.

Names are imported on first use, so that importing this package loads no framework, does not start MPI, and keeps the
monitor small.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hvdsafe import keras as keras
    from hvdsafe import savers as savers
    from hvdsafe.adapters.tensorflow.tensorflow import filler_like, session_batches
    from hvdsafe.errors import CudaError, CudaTimeout, Error, MismatchError, OptionError, PeerError, UsageError
    from hvdsafe.model.verdict import Abort
    from hvdsafe.rank.callbacks import on_abort
    from hvdsafe.rank.lifecycle import abort, init, protect, shutdown
    from hvdsafe.rank.marks import cuda_synchronize, section, step
    from hvdsafe.rescuing.rescuer import Rescue, rescue
    from hvdsafe.votes.iteration import Epoch, Iteration, iterate
    from hvdsafe.votes.voting import Agreement, agree, barrier

__version__ = "0.2.0"
__all__ = [
    "Abort", "Agreement", "CudaError", "CudaTimeout", "Epoch", "Error", "Iteration", "MismatchError", "OptionError",
    "PeerError", "Rescue", "UsageError", "abort", "agree", "barrier", "cuda_synchronize", "filler_like", "init",
    "iterate", "on_abort", "protect", "rescue", "section", "session_batches", "shutdown", "step",
]  # fmt: skip

_HOMES = (
    "errors", "rank.lifecycle", "rank.marks", "rank.callbacks", "rescuing.rescuer", "votes.iteration", "votes.voting",
    "adapters.tensorflow.tensorflow",
)  # fmt: skip
_MODULES = ("keras", "savers")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"hvdsafe.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'hvdsafe' has no attribute {name!r}")
    for home in _HOMES:
        exported = vars(importlib.import_module(f"hvdsafe.{home}"))
        globals().update((known, exported[known]) for known in __all__ if known in exported and known not in globals())
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]
