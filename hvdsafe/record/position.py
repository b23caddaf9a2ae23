"""Where training is, in the program's own numbers."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from hvdsafe.record import layout


class Stage(enum.IntEnum):
    UNKNOWN = 0
    TRAINING = 1
    EVALUATION = 2
    BETWEEN_STEPS = 3  # of an epoch, such as in the callbacks at its end
    GLOBAL = 4  # the step counts on through all epochs
    OPTIMIZER = 5  # only the optimizer's count is known
    RESUMED_OPTIMIZER = 6  # its checkpoint had no count
    BACKWARD = 7  # only the number of backward passes is known
    AFTER_FIT = 8  # in place of the step stands the number of reductions by then


_STEP_NAMES = {
    Stage.TRAINING: "step {}",
    Stage.EVALUATION: "evaluation step {}",
    Stage.GLOBAL: "global step {}",
    Stage.OPTIMIZER: "optimizer step {}",
    Stage.RESUMED_OPTIMIZER: "optimizer step {} since the checkpoint",
    Stage.BACKWARD: "backward pass {}",
}
_EPOCH_PARTS = 100  # Trainer's log has two decimals


class Position(NamedTuple):
    stage: Stage
    epoch: float | None
    step: int

    def in_words(self, reductions: int) -> str:
        parts = [] if self.epoch is None else ["epoch " + f"{self.epoch:.2f}".rstrip("0").rstrip(".")]
        if self.stage is Stage.AFTER_FIT:  # until the program trains on in some other way
            return f"after {parts[0]}, the last of model.fit" if parts and reductions == self.step else ""
        if self.stage in _STEP_NAMES:
            parts.append(_STEP_NAMES[self.stage].format(self.step))
        return ", ".join(parts)


def epoch_word(epoch: float | None) -> int:
    """Returns an epoch as the record holds it."""
    return 0 if epoch is None else round(round(epoch, 2) * _EPOCH_PARTS) + 1


def counted_epoch(header: Sequence[int]) -> float | None:
    return (header[layout.EPOCH] - 1) / _EPOCH_PARTS if header[layout.EPOCH] else None


def read(header: Sequence[int]) -> Position:
    """Returns the step that the program has given, or else the one that its framework counts."""
    if header[layout.GIVEN_STEP]:
        return Position(Stage.GLOBAL, None, header[layout.GIVEN_STEP] - 1)
    return Position(Stage(header[layout.STAGE]), counted_epoch(header), header[layout.OWN_STEP])
