"""hvdsafe.keras.fit on 2 ranks, where the data or the model is unusual or the job is pre-empted."""

import math
import os
import signal
import tempfile

import horovod.tensorflow.keras as hvd
import numpy as np
import pytest
import tensorflow as tf
from horovod.tensorflow import allreduce

import hvdsafe

hvdsafe.init()
keras, layers, callbacks = tf.keras, tf.keras.layers, tf.keras.callbacks
X = np.random.default_rng(hvd.rank()).normal(size=(8, 2)).astype("float32")
Y = np.arange(8, dtype="float32") % 2
EVEN = tf.data.Dataset.from_tensor_slices((X, Y)).batch(2)


def compiled(model, loss="mse"):
    model.compile(hvd.DistributedOptimizer(keras.optimizers.legacy.SGD(0.1)), loss)
    return model


def new_model(*first, kind=keras.Sequential):
    keras.utils.set_random_seed(0)
    return compiled(kind([layers.Input([2]), *first, layers.Dense(1)]))


def first_batches(on_rank_0, on_rank_1):
    return EVEN.take((on_rank_0, on_rank_1)[hvd.rank()])


def an_epoch_without_data_has_no_loss_and_ends_training():
    model = new_model()
    losses = hvdsafe.keras.fit(model, iter(list(EVEN)), epochs=5).history["loss"]
    assert len(losses) == 2 and losses[0] > 0 and math.isnan(losses[1])
    history = hvdsafe.keras.fit(model, first_batches(4, 0), epochs=5)
    assert history.epoch == [0] and history.epoch_of_ranks.batches == {0: 0, 1: 0}


def endless_data_is_refused_for_validation_and_can_be_stopped_in_training():
    model = new_model()
    with pytest.raises(hvdsafe.OptionError, match="validation_steps"):
        hvdsafe.keras.fit(model, EVEN, validation_data=EVEN.repeat() if hvd.rank() else EVEN)
    stop = callbacks.LambdaCallback(on_batch_end=lambda batch, logs: setattr(model, "stop_training", batch == 5))
    assert hvdsafe.keras.fit(model, EVEN.repeat(), callbacks=[stop]).epoch_of_ranks.batches == {0: 6, 1: 6}


class Counter(layers.Layer):
    def build(self, shape):
        self.steps = self.add_weight("steps", initializer="zeros", trainable=False)

    def call(self, values):
        self.steps.assign_add(1.0)
        return values


def a_filler_advances_counters_and_leaves_batch_statistics_alone():
    normalization, counter = layers.BatchNormalization(), Counter()
    model = new_model(normalization, counter)
    arguments = {"until": "longest", "filler": (X, Y), "class_weight": {0: 1, 1: 2}, "validation_data": EVEN.take(0)}
    history = hvdsafe.keras.fit(model, first_batches(4, 0), **arguments)
    assert float(counter.steps) == 4 and math.isnan(history.history["val_loss"][0])
    assert normalization.moving_mean.numpy().any() == (hvd.rank() == 0)


class OwnWays(keras.Sequential):
    @tf.function
    def train_step(self, batch):
        return super().train_step(batch)

    def evaluate(self, x, *arguments, **keywords):
        return super().evaluate(x.take(1), *arguments, **keywords)


def a_compiled_train_step_has_the_weight_only_under_longest():
    expected, model = new_model(), new_model(kind=OwnWays)
    for one in (expected, model):
        for until, shard in (("shortest", EVEN), ("longest", first_batches(4, 1))) * 2:
            hvdsafe.keras.fit(one, shard, until=until, validation_data=EVEN)
    np.testing.assert_allclose(model.get_weights()[0], expected.get_weights()[0], rtol=1e-5)


class PartlyOwnLoss(keras.Sequential):
    def train_step(self, batch):
        with tf.GradientTape() as tape:
            outputs = self(batch[0])
            loss = self.compute_loss(*batch, outputs) / 2 + keras.losses.MeanSquaredError()(batch[1], outputs) / 2
        self.optimizer.minimize(loss, self.trainable_variables, tape=tape)
        return self.get_metrics_result()


class InsideItsTape(keras.Sequential):
    def train_step(self, batch):
        with tf.GradientTape(persistent=True) as tape:
            gradients = tape.gradient(self.compute_loss(*batch, self(batch[0])), self.trainable_variables)
        self.optimizer.apply_gradients(zip(map(allreduce, gradients), self.trainable_variables))
        return self.get_metrics_result()


class InsideAnotherTape(keras.Sequential):
    def train_step(self, batch):
        kernel, bias = self.trainable_variables
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                loss = self.compute_loss(*batch, self(batch[0]))
            of_bias = inner.gradient(loss, bias)
        self.optimizer.apply_gradients([(outer.gradient(loss, kernel), kernel), (of_bias, bias)])
        return self.get_metrics_result()


def a_loss_from_anywhere_has_the_weight():
    expected, *models = (new_model(kind=kind) for kind in (keras.Sequential, PartlyOwnLoss, InsideItsTape))
    hvdsafe.keras.fit(expected, first_batches(4, 1), until="longest")
    for model in models:
        hvdsafe.keras.fit(model, first_batches(4, 1), until="longest")
        np.testing.assert_allclose(model.get_weights()[0], expected.get_weights()[0], rtol=1e-5)
    with np.testing.assert_raises_regex(hvdsafe.UsageError, "any other tape"):
        hvdsafe.keras.fit(new_model(kind=InsideAnotherTape), first_batches(4, 1), until="longest")


class Largest(keras.metrics.Metric):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.value = self.add_weight("value", initializer="zeros")

    def update_state(self, labels, outputs, sample_weight=None):
        self.value.assign(tf.maximum(self.value, tf.reduce_max(labels)))

    def result(self):
        return self.value


class MergedLargest(Largest):
    def merge_state(self, others):
        for other in others:
            self.value.assign(tf.maximum(self.value, other.value))


class Total(Largest):
    def update_state(self, labels, outputs, sample_weight=None):
        self.value.assign(self.value + tf.reduce_sum(labels))

    def reset_state(self):
        self.value.assign(0.5)


def a_metric_is_merged_in_its_own_way_or_added_up_or_refused():
    def figure(metric):
        model = new_model()
        model.compile(model.optimizer, "mse", metrics=[metric])
        return hvdsafe.keras.evaluate(model, X, Y * (2 + hvd.rank()), batch_size=2)[metric.name]

    total = Total()
    total.reset_state()
    assert (figure(MergedLargest()), figure(total)) == (3, 20.5)
    with pytest.raises(hvdsafe.UsageError, match="merge_state"):
        figure(Largest())


def a_list_of_arrays_can_be_the_inputs():
    inputs = [layers.Input([2]), layers.Input([2])]
    model = keras.Model(inputs, layers.Dense(1)(layers.Add()(inputs)))
    model.add_loss(tf.reduce_mean(model.output**2))
    assert hvdsafe.keras.fit(compiled(model, None), [X, X], batch_size=2).epoch_of_ranks.batches == {0: 4, 1: 4}


def pre_emption_keeps_the_backup_and_the_best_checkpoint():
    model = new_model()

    def pre_empt(batch, logs):
        if hvd.rank() == 1 and int(model.optimizer.iterations) == 6:
            os.kill(os.getpid(), signal.SIGUSR1)

    with tempfile.TemporaryDirectory() as folder:
        best = callbacks.ModelCheckpoint(f"{folder}/best-{{epoch}}.h5", save_best_only=True, save_weights_only=True)
        backup = callbacks.BackupAndRestore(f"{folder}/backup")
        listeners = [best, backup, callbacks.LambdaCallback(on_batch_end=pre_empt)]
        history = hvdsafe.keras.fit(model, EVEN, epochs=5, validation_data=EVEN, callbacks=listeners).history
        assert len(history["loss"]) == 2 and history["loss"][1] > 0 and math.isnan(history["val_loss"][1])
        assert sorted(os.listdir(folder)) == ["backup", "best-1.h5"]
        assert tf.train.latest_checkpoint(f"{folder}/backup/chief") and backup.delete_checkpoint


an_epoch_without_data_has_no_loss_and_ends_training()
endless_data_is_refused_for_validation_and_can_be_stopped_in_training()
a_filler_advances_counters_and_leaves_batch_statistics_alone()
a_compiled_train_step_has_the_weight_only_under_longest()
a_loss_from_anywhere_has_the_weight()
a_metric_is_merged_in_its_own_way_or_added_up_or_refused()
a_list_of_arrays_can_be_the_inputs()
pre_emption_keeps_the_backup_and_the_best_checkpoint()
print("all edges hold", flush=True)
