"""Where training is, in the program's own numbers."""

from __future__ import annotations

import enum


class Stage(enum.IntEnum):
    UNKNOWN = 0
    TRAINING = 1
    EVALUATION = 2
    BETWEEN_STEPS = 3  # of an epoch, such as in the callbacks at its end
    OPTIMIZER = 4  # only the optimizer's count is known
    BACKWARD = 5  # only the number of backward passes is known


_STEP_NAMES = {
    Stage.TRAINING: "step",
    Stage.EVALUATION: "evaluation step",
    Stage.OPTIMIZER: "optimizer step",
    Stage.BACKWARD: "backward pass",
}


def in_words(stage: int, epoch: int, step: int) -> str:
    """Epochs count from 1, and 0 stands for none."""
    parts = [f"epoch {epoch}"] if epoch else []
    if stage in _STEP_NAMES:
        parts.append(f"{_STEP_NAMES[Stage(stage)]} {step}")
    return ", ".join(parts)
