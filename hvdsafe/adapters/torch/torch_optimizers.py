"""Counts the steps of PyTorch's optimizers, from the number in their checkpoint on."""

from __future__ import annotations

import importlib
import weakref
from typing import Any, NamedTuple

from hvdsafe.adapters import own_count
from hvdsafe.adapters.late_hooks import Place
from hvdsafe.adapters.own_count import Counter
from hvdsafe.record.position import Stage
from hvdsafe.util import debug


class _Count(NamedTuple):
    steps: int = 0
    stage: Stage = Stage.OPTIMIZER


_counts: weakref.WeakKeyDictionary[Any, _Count] = weakref.WeakKeyDictionary()
_is_following_all = False


def _note_step(optimizer: Any) -> None:
    """Counts a step. Of several optimizers, the one that has stepped last is shown."""
    before = _counts.get(optimizer)
    count = _counts[optimizer] = _first_count(optimizer) if before is None else _Count(before.steps + 1, before.stage)
    own_count.note(Counter.OPTIMIZER, count.stage, count.steps)


def _note_horovods_step(optimizer: Any, *_: Any, **__: Any) -> None:
    if not _is_following_all:
        _note_step(optimizer)


def _step_in(state: Any) -> Any:
    """Returns the count that Adam and its kin keep for each parameter, or None."""
    first: dict[str, Any] = next(iter(state.values()), {})
    return first.get("step")


def _first_count(optimizer: Any) -> _Count:
    step = _step_in(optimizer.state)
    # Reading one on the GPU would wait for that.
    return _Count(1 if step is None or (hasattr(step, "device") and step.device.type != "cpu") else int(step))


def _note_checkpoint(optimizer: Any, state_dict: Any) -> None:
    step = _step_in(state_dict["state"])  # if it is on the GPU, the program has just waited for it to get there
    if step is not None:
        _counts[optimizer] = _Count(int(step))
    elif state_dict["state"]:  # libraries also load an empty one, to move an optimizer to its device
        _counts[optimizer] = _Count(0, Stage.RESUMED_OPTIMIZER)
    own_count.let_go(Counter.OPTIMIZER)


def follow_all() -> None:
    """Counts for all optimizers, except while torch.compile runs their step, and before PyTorch 2.3."""
    global _is_following_all
    if _is_following_all:
        return
    is_compiling = importlib.import_module("torch.compiler").is_compiling

    def note_step(optimizer: Any) -> None:
        with debug.ignoring(Exception):  # never at the cost of the step
            _note_step(optimizer)

    def hook(optimizer: Any, arguments: Any, keywords: Any) -> None:
        if not is_compiling():
            note_step(optimizer)

    # torch.compile must read this hook to see that it does nothing, and it is told to skip all of our files.
    hook.__code__ = hook.__code__.replace(co_filename="<hvdsafe>")
    importlib.import_module("torch.optim.optimizer").register_optimizer_step_post_hook(hook)
    _is_following_all = True


PLACES = [
    Place("torch.optim.optimizer", "Optimizer", "load_state_dict", after=_note_checkpoint),
    Place("horovod.torch.optimizer", "_DistributedOptimizer", "step", after=_note_horovods_step),
]
