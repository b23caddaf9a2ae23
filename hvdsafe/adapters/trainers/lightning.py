"""Lightning: follows its Trainer's step and epoch."""

from __future__ import annotations

from typing import Any

from hvdsafe.adapters import own_count
from hvdsafe.adapters.late_hooks import Place
from hvdsafe.adapters.own_count import Counter
from hvdsafe.model.state import Loop
from hvdsafe.record.position import Stage


def _before_callbacks(trainer: Any, hook_name: str, *_: Any, **__: Any) -> None:
    if trainer.state.fn != "fit" or hook_name in ("setup", "teardown", "on_fit_start"):
        return  # the checkpoint has not been read yet, or the numbers are no longer those of training
    own_count.note_loop(Loop.TRAINER)
    own_count.note(Counter.LOOP, Stage.GLOBAL, trainer.global_step, trainer.current_epoch)
    if hook_name == "on_fit_end":
        own_count.let_go(Counter.LOOP)


PLACES = [
    Place(f"{package}.trainer.call", "", "_call_callback_hooks", before=_before_callbacks)
    for package in ("lightning.pytorch", "pytorch_lightning")
]
