"""Stands in for the DataHandler that drives Keras's `fit` and `evaluate`, and has the ranks vote before each step.

Keras fetches inside the compiled step, where one rank's end of data leaves the others in an allreduce. Here Python
fetches first. Names that begin with an underscore and are used from outside are those that Keras expects.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from hvdsafe.adapters.tensorflow.tensorflow import filler_like
from hvdsafe.errors import OptionError, UsageError
from hvdsafe.keras import keras_metrics, keras_steps
from hvdsafe.keras.keras_shards import Shard
from hvdsafe.util.text import ranks_do, say
from hvdsafe.votes import channel, voting
from hvdsafe.votes.iteration import iterate
from hvdsafe.votes.stop_request import stop_request

_END = object()
_NO_DATA = (
    "there was no data for this epoch, so training ends. A generator lasts for one epoch only, and an empty shard "
    'needs until="longest".'
)


def _from_all_ranks(what: str, number: int) -> list[int]:
    current = channel.require("keras")
    voting.cast(current, current.lane(), what, 0, None)
    return voting.gather(current.lane(), what, number)


def _warn_once(text: str) -> None:
    if channel.require("keras").world.rank == 0:
        say(f"warning: {text}")


class AgreedEpochs:
    should_sync = False

    def __init__(self, model: Any, shard: Shard, until: str, filler: Any, trains: bool) -> None:
        self.iteration = iterate(shard, until=until)
        self._uses_all = self.iteration.until == "longest"
        self.step = keras_steps.Step(model, shard.element_spec, is_weighted=trains and self._uses_all)
        self._model, self._shard, self._filler, self._trains = model, shard, filler, trains
        self._initial_epoch = self._initial_step = 0  # fit sets these, after BackupAndRestore has had its say
        self.inferred_steps = self._agreed_length()
        self._check_that_epochs_end()
        self.is_pre_empted = False
        self._lacked_data = False  # for even the first step of the last epoch
        self.step_increment = 0
        self.is_empty_step = False
        self._batches: Iterator[Any] = iter(())
        self._batch: Any = _END
        self._logs: dict[str, Any] = {}

    def _agreed_length(self) -> int | None:
        own = self._shard.length
        lengths = [count - 1 for count in _from_all_ranks("the shards' lengths", 0 if own is None else own + 1)]
        if min(lengths) < 0:
            return None
        return max(lengths) if self._uses_all else min(lengths)

    def _check_that_epochs_end(self) -> None:
        endless = _from_all_ranks("which shards are endless", int(self._shard.is_endless))
        if not (any(endless) if self._uses_all else all(endless)):
            return
        if not self._trains:
            raise OptionError("The data to evaluate repeats for ever. Pass validation_steps, or steps to evaluate.")
        _warn_once("the data repeats for ever, so only a callback can end the first epoch. Pass steps_per_epoch.")

    def enumerate_epochs(self) -> Iterator[tuple[int, AgreedEpochs]]:
        if self._trains:
            self._resume_like_rank_0()
        for epoch in self._shard.epochs(self._initial_epoch, self._initial_step):
            yield epoch, self

    def _resume_like_rank_0(self) -> None:
        """Gives all ranks what BackupAndRestore has done there. Often only that rank keeps backups."""
        model = self._model
        optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)  # as under mixed precision
        epochs = _from_all_ranks("the first epoch", int(self._initial_epoch))
        steps = _from_all_ranks("the first step", int(self._initial_step))
        self._initial_epoch, self._initial_step = epochs[0], steps[0]
        has_resumed_alone = len({*zip(epochs, steps)}) > 1
        is_built = _from_all_ranks("the optimizer", int(getattr(optimizer, "_built", False)))
        if not (has_resumed_alone or any(is_built)) or not all(_from_all_ranks("the model", int(model.built))):
            return
        # Variables that are made inside the step get other names, by which Horovod could not match them.
        if hasattr(optimizer, "_create_all_weights"):
            optimizer._create_all_weights(model.trainable_variables)
        elif not is_built[channel.require("keras").world.rank]:
            optimizer.build(model.trainable_variables)
        # Horovod's callback does so only after the first step, which would then mix in the gradients of a fresh model.
        if has_resumed_alone and "horovod.tensorflow" in sys.modules:
            own = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
            for index, variable in enumerate([*model.variables, *own]):
                variable.assign(sys.modules["horovod.tensorflow"].broadcast(variable, 0, f"resumed_{index}"))

    def steps(self) -> Iterator[int]:
        step, self._initial_step = self._initial_step, 0
        self._batches, self._logs = iter(self.iteration), {}
        self._batch = next(self._batches, _END)
        self._lacked_data = self._batch is _END and step == 0
        if self._batch is _END:
            # Keras refuses an epoch without logs. Callbacks hear nothing of this step.
            self.is_empty_step = True
            yield step
        while self._batch is not _END:
            yield step
            step += self.step_increment + 1
            self._batch = next(self._batches, _END)

    def run_execution(self) -> dict[str, Any]:
        """Does what Keras's train or test function does: up to `steps_per_execution` steps."""
        if self.is_empty_step:
            return self._logs
        self._run_step()
        self.step_increment = 0
        for _ in range(int(self._model._steps_per_execution.numpy()) - 1):
            self._batch = next(self._batches, _END)
            if self._batch is _END:
                break
            self._run_step()
            self.step_increment += 1
        return self._logs

    def _run_step(self) -> None:
        is_filler = self.iteration.is_filler
        batch = self._filler_batch() if is_filler else self._batch
        weight = self.iteration.weight(tf.nest.flatten(batch)[0].shape[0]) if self.step.is_weighted else 1.0
        if is_filler:
            self.step.run_filler(batch)
            self._logs = self._logs or dict(self._model.get_metrics_result())
        else:
            # A real batch is the safer filler: a model may reject zeros.
            self._filler = batch
            self._logs = self.step.run(batch, weight)

    def _filler_batch(self) -> Any:
        spec, filler = self._shard.element_spec, self._filler
        if isinstance(filler, tuple) and isinstance(spec, tuple) and len(filler) != len(spec):
            # Only one of the two has sample weights, as after class_weight or in validation.
            return (*filler, *filler_like(self._shard)[len(filler) :])[: len(spec)]
        if filler is not None:
            return filler
        if spec is None:
            raise UsageError("This rank has no batch at all. Pass one as filler, or use a tf.data.Dataset.")
        return filler_like(self._shard)

    @contextlib.contextmanager
    def catch_stop_iteration(self) -> Iterator[None]:
        """Keras puts this around the steps of one epoch."""
        try:
            yield
            if self._batch is not _END:  # a callback has stopped this rank, and the others must hear of it
                self.iteration.stop()
                next(self._batches, None)
            had_no_step = self.is_empty_step
        finally:
            self._batches, self.is_empty_step = iter(()), False
        keras_metrics.merge_over_ranks(self._model)
        self._logs.update(self._model.get_metrics_result())  # Keras holds this very dict
        epoch = self.iteration.epoch
        is_cut_evaluation = not self._trains and epoch is not None and bool(epoch.stopped_by)
        if had_no_step or is_cut_evaluation:
            # A loss of 0, or that of a few batches, would pass for the best so far.
            self._logs.update(dict.fromkeys(self._logs, math.nan))

    def agree_on_stopping(self) -> None:
        """Votes on stopping, after the callbacks have seen the end of an epoch."""
        agreed = voting.agree(not self._shard.has_run_dry, stop=self._model.stop_training)
        is_short = bool(agreed.out_of_data) and not (self._uses_all and agreed.any_data)
        if agreed.stops:
            self.is_pre_empted = any(_from_all_ranks("the stop signal", int(stop_request.read())))
        elif is_short:
            short = ranks_do(agreed.out_of_data, "has", "have")
            _warn_once(f"{short} run out of data before steps_per_epoch, so training ends. Use dataset.repeat().")
        elif self._lacked_data:
            _warn_once(_NO_DATA)
        self._model.stop_training = bool(agreed.stops) or is_short or self._lacked_data
