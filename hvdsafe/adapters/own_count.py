"""Writes the epoch and step that the program's libraries count into the record. The outermost library's count wins."""

from __future__ import annotations

import enum

from hvdsafe.model.state import Loop
from hvdsafe.record import layout, position
from hvdsafe.record.position import Stage
from hvdsafe.record.writer import recorder


class Counter(enum.IntEnum):
    BACKWARD = 0
    OPTIMIZER = 1
    ENGINE = 2  # such as DeepSpeed's, which drives the optimizer
    LOOP = 3  # whoever runs the epochs


_counter = Counter.BACKWARD
_marks_passed = 0


def note(counter: Counter, stage: Stage, step: int, epoch: float | None = None) -> None:
    """Writes the position, unless an outer library is counting."""
    global _counter
    if counter < _counter:
        return
    _counter, header = counter, recorder.header
    if step != header[layout.OWN_STEP]:
        header[layout.OWN_STEPS_SEEN] += 1
    header[layout.STAGE], header[layout.OWN_STEP], header[layout.EPOCH] = stage, step, position.epoch_word(epoch)


def let_go(counter: Counter) -> None:
    """Lets a lesser counter take over, if the program trains on. Until then the position stays."""
    global _counter
    if counter is _counter:
        _counter = Counter.BACKWARD


def note_backward_pass() -> None:
    header = recorder.header
    header[layout.BACKWARD_PASSES] += 1
    if not _counter:
        note(Counter.BACKWARD, Stage.BACKWARD, header[layout.BACKWARD_PASSES])


def note_mark(stage: Stage, step: int = 0, epoch: float | None = None) -> None:
    """Notes that a loop is between two whole steps. Without `epoch`, it is in the same one as before."""
    global _marks_passed
    _marks_passed += 1
    note(Counter.LOOP, stage, step, position.counted_epoch(recorder.header) if epoch is None else epoch)


def marks_passed() -> int:
    return _marks_passed


def note_loop(loop: Loop) -> None:
    if recorder.facts.loop is not loop:
        recorder.note_facts(loop=loop)
