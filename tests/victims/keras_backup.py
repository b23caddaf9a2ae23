"""hvdsafe.keras.fit on 2 ranks, of which only the first has BackupAndRestore. It is interrupted and resumes."""

import sys

import horovod.tensorflow.keras as hvd
import numpy as np
import tensorflow as tf

import hvdsafe

hvdsafe.init()
keras, callbacks = tf.keras, tf.keras.callbacks
X = np.random.default_rng(hvd.rank()).normal(size=(8, 2)).astype("float32")
optimizers = keras.optimizers.legacy if sys.argv[1] == "legacy" else keras.optimizers


class Interrupted(Exception):
    pass


def interrupt(epoch, _):
    if epoch == 2:
        raise Interrupted


def train(folder, *more):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Input([2]), keras.layers.Dense(1)])
    optimizer = hvd.DistributedOptimizer(optimizers.Adam(0.1))
    model.compile(keras.mixed_precision.LossScaleOptimizer(optimizer) if sys.argv[1] == "scaled" else optimizer, "mse")
    backup = [callbacks.BackupAndRestore(folder)] if hvd.rank() == 0 and folder else []
    listeners = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), *backup, *more]
    history = hvdsafe.keras.fit(model, X, X.sum(1), batch_size=2, shuffle=False, epochs=4, callbacks=listeners)
    return history.epoch, model.get_weights()[0], int(model.optimizer.iterations)


try:
    train("backup", callbacks.LambdaCallback(on_epoch_begin=interrupt))
except Interrupted:
    epochs, weights, steps_in_all = train("backup")
_, expected, steps = train(None)
assert (epochs, steps_in_all) == ([2, 3], steps), (epochs, steps_in_all)
np.testing.assert_allclose(weights, expected, rtol=1e-5)
print("resumed to the same weights", flush=True)
