"""DeepSpeed: follows its engine's step. The optimizer inside it may step once for each group of parameters."""

from __future__ import annotations

from typing import Any

from hvdsafe.adapters import own_count
from hvdsafe.adapters.late_hooks import Place
from hvdsafe.record.position import Stage


def _note_step(engine: Any, *_: Any, **__: Any) -> None:
    own_count.note(own_count.Counter.ENGINE, Stage.GLOBAL, engine.global_steps)


PLACES = [
    Place("deepspeed.runtime.engine", "DeepSpeedEngine", "step", before=_note_step, after=_note_step),
    Place("deepspeed.runtime.engine", "DeepSpeedEngine", "load_checkpoint", after=_note_step),
    Place("deepspeed.runtime.pipe.engine", "PipelineEngine", "train_batch", before=_note_step, after=_note_step),
]
