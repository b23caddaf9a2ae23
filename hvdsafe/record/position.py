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
    AFTER_FIT = 6  # in place of the step stands the number of reductions by then


_STEP_NAMES = {
    Stage.TRAINING: "step",
    Stage.EVALUATION: "evaluation step",
    Stage.OPTIMIZER: "optimizer step",
    Stage.BACKWARD: "backward pass",
}


def in_words(stage: int, epoch: int, step: int, reductions: int) -> str:
    """Epochs count from 1, and 0 stands for none."""
    if stage == Stage.AFTER_FIT:  # until the program trains on in some other way
        return f"after epoch {epoch}, the last of model.fit" if epoch and reductions == step else ""
    parts = [f"epoch {epoch}"] if epoch else []
    if stage in _STEP_NAMES:
        parts.append(f"{_STEP_NAMES[Stage(stage)]} {step}")
    return ", ".join(parts)
