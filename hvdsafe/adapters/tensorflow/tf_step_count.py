"""Reads the step that TensorFlow keeps in a variable. That runs an op, so it is done only for a report."""

from __future__ import annotations

import weakref
from typing import Any

from hvdsafe.adapters.late_hooks import Place
from hvdsafe.record.writer import recorder
from hvdsafe.util import debug

_OPTIMIZER_CLASSES = (
    ("tensorflow.python.keras.optimizer_v2.optimizer_v2", "OptimizerV2"),  # up to TensorFlow 2.5
    ("keras.optimizer_v2.optimizer_v2", "OptimizerV2"),
    ("keras.optimizers.optimizer_v2.optimizer_v2", "OptimizerV2"),
    ("keras.optimizers.optimizer_experimental.optimizer", "_BaseOptimizer"),
    *((f"{home}.optimizers.legacy.optimizer_v2", "OptimizerV2") for home in ("keras", "keras.src", "tf_keras.src")),
    *((f"{home}.optimizers.optimizer", "_BaseOptimizer") for home in ("keras", "keras.src", "tf_keras.src")),
)
_sessions: weakref.WeakSet[Any] = weakref.WeakSet()
_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()


def _note_session(session: Any, *_: Any, **__: Any) -> None:
    _sessions.add(session)


def _note_optimizer(optimizer: Any, *_: Any, **__: Any) -> None:
    _optimizers.add(optimizer)


PLACES = (
    Place("tensorflow.python.client.session", "BaseSession", "__init__", after=_note_session),
    *(Place(module, owner, "__init__", after=_note_optimizer) for module, owner in _OPTIMIZER_CLASSES),
)


def open_sessions() -> list[Any]:
    return [session for session in list(_sessions) if not session._closed]


def read() -> str:
    """Returns text such as "global step 50". Empty if the program has no such count. It may block, as on a hung GPU."""
    recorder.hide_this_thread()
    counts = [(0, "")]
    for session in list(_sessions):
        with debug.ignoring(Exception):  # it is closed, or has no such variable
            counts.append((int(session.run(session.graph.get_collection("global_step")[0])), "global step"))
    for optimizer in list(_optimizers):
        with debug.ignoring(Exception):  # it has not run, or is part of a graph
            counts.append((int(vars(optimizer)["_iterations"].numpy()), "optimizer step"))
    count, name = max(counts)
    return f"{name} {count}" if count else ""
