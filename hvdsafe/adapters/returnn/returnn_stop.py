"""Stops RETURNN at the stop signal.

RETURNN resumes only from the end of an epoch. So a rank that gets the signal acts as if its data had run out, RETURNN
ends the epoch on all ranks in its own way, and the job exits once that epoch is saved. The last epoch is never cut
short, since its model would pass for a finished one.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from hvdsafe.adapters.late_hooks import Place
from hvdsafe.votes import preemption
from hvdsafe.votes.stop_request import stop_request


class _Loader:
    """Stands in for the engine's loader until that is asked for the epoch's batches."""

    def __init__(self, engine: Any) -> None:
        self._engine, self._loader = engine, engine._train_dataloader

    def __iter__(self) -> Iterator[Any]:
        self._engine._train_dataloader = self._loader
        return _until_stopped(iter(self._loader))


def _until_stopped(batches: Iterator[Any]) -> Iterator[Any]:
    """Gives at least one batch, without which an epoch has no score."""
    for batch in batches:
        yield batch
        if preemption.is_due():
            return


def _cut_loader_short(engine: Any) -> None:
    if stop_request.toolkit_signal and engine.epoch != engine._final_epoch:
        engine._train_dataloader = _Loader(engine)


def _cut_run_short(runner: Any, *_: Any, **__: Any) -> None:
    if preemption.is_due() and runner._should_train and runner.engine.epoch != runner.engine.final_epoch:
        provider = runner.data_provider

        def has_no_more(session: Any) -> bool:
            del provider.have_more_data  # RETURNN asks again, as it empties the queue to end its thread
            return False

        provider.have_more_data, provider.have_reached_end = has_no_more, lambda: True


def _before_training(engine: Any) -> None:
    if preemption.is_agreed():
        preemption.leave()


def _after_torch_epoch(engine: Any) -> None:
    if preemption.is_agreed() and engine.epoch != engine._final_epoch:
        if engine.epoch % engine._save_model_epoch_interval and engine.model_filename:
            engine._save_model()
            engine._save_optimizer()
        preemption.leave()


def _after_tensorflow_epoch(engine: Any) -> None:
    if preemption.is_agreed() and engine.epoch != engine.final_epoch:
        if engine.epoch % engine.save_model_epoch_interval and engine.model_filename:
            engine.save_model(engine.get_epoch_model_filename())
        preemption.leave()


PLACES = [
    Place("returnn.tf.engine", "Engine", "train", before=_before_training),
    Place("returnn.tf.engine", "Runner", "_print_process", after=_cut_run_short),
    Place("returnn.tf.engine", "Engine", "train_epoch", after=_after_tensorflow_epoch),
    Place("returnn.torch.engine", "Engine", "train", before=_before_training),
    Place("returnn.torch.engine", "Engine", "train_epoch", before=_cut_loader_short, after=_after_torch_epoch),
]
