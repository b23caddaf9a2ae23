"""Follows RETURNN's epoch and step, and finds its log files."""

from __future__ import annotations

import logging
from typing import Any

from hvdsafe.adapters import own_count
from hvdsafe.adapters.late_hooks import Place
from hvdsafe.adapters.returnn import returnn_errors
from hvdsafe.model.state import Loop
from hvdsafe.record import layout
from hvdsafe.record.position import Stage
from hvdsafe.record.writer import recorder

# These take the arguments of RETURNN's function, under the same names.


def _begin(is_training: bool, engine: Any) -> None:
    own_count.note_loop(Loop.CONFIGURED)
    recorder.note_facts(may_step_alone=is_training)
    own_count.note_mark(Stage.TRAINING if is_training else Stage.EVALUATION, 0, engine.epoch or None)


def _end(*_: Any, **__: Any) -> None:
    recorder.note_facts(may_step_alone=False)
    own_count.note_mark(Stage.BETWEEN_STEPS)


def _step_done(report_prefix: str, step: int, *_: Any, **__: Any) -> None:
    own_count.note_mark(Stage(recorder.header[layout.STAGE]), step + 1)


def _run(runner: Any, *_: Any, **__: Any) -> None:
    _begin(runner._should_train, runner.engine)


def _run_done(runner: Any, *_: Any, **__: Any) -> None:
    if runner.run_exception is None:  # or else the step in which it has failed stays
        _end()
    returnn_errors.note_end_of_run(runner)


def _runners_step_done(runner: Any, *arguments: Any, **keywords: Any) -> None:
    _step_done(*arguments, **keywords)


def _note_log_files(*_: Any, **__: Any) -> None:
    handlers = [*logging.getLogger("returnn").handlers, *logging.getLogger("v1").handlers]  # its name in 2020
    files = [handler.baseFilename for handler in handlers if isinstance(handler, logging.FileHandler)]
    recorder.note_facts(log_files=tuple(files))


PLACES = [
    Place("returnn.log", "Log", "initialize", after=_note_log_files),
    Place("returnn.tf.engine", "Runner", "run", before=_run, after=_run_done),
    Place("returnn.tf.engine", "Runner", "_print_process", after=_runners_step_done),
    Place("returnn.torch.engine", "Engine", "train_epoch", before=lambda engine: _begin(True, engine), after=_end),
    Place("returnn.torch.engine", "Engine", "eval_model", before=lambda engine, **_: _begin(False, engine), after=_end),
    Place("returnn.torch.engine", "", "_print_process", after=_step_done),
]
