"""On even shards, hvdsafe.keras.fit must give the weights, history and callback calls of model.fit."""

import gc
import sys
import tempfile

import horovod.tensorflow.keras as hvd
import numpy as np
import tensorflow as tf

import hvdsafe

hvdsafe.init()
keras, callbacks = tf.keras, tf.keras.callbacks
draw = np.random.default_rng(hvd.rank())
X, Y = draw.normal(size=(20, 3)).astype("float32"), draw.integers(2, size=20).astype("float32")


class Calls(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.calls = []
        for hook in ("train_batch_begin", "train_batch_end", "test_batch_end", "epoch_begin", "epoch_end"):
            setattr(self, f"on_{hook}", lambda index, logs=None, hook=hook: self.calls.append((hook, index)))


class Interruption(callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2:
            raise InterruptedError


class ActsAlone(callbacks.Callback):
    """Uses the model on one rank only, and later has the step traced anew."""

    def on_epoch_end(self, epoch, logs=None):
        if hvd.rank() == 0:
            self.model.predict(X, verbose=0)
            self.model.test_on_batch(X, Y)
        self.model.layers[0].trainable = False
        self.model.make_train_function(force=True)


class Batches(keras.utils.Sequence):
    shift = 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        start = 4 * index + self.shift
        return X[start : start + 4], Y[start : start + 4]

    def on_epoch_end(self):
        self.shift += 1


def dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(20).batch(4)


def generator():
    while True:
        yield from ((X[start : start + 4], Y[start : start + 4]) for start in range(0, 20, 4))


def new_model(**compiling):
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    given = keras.Input([3])
    hidden = keras.layers.Dropout(0.2)(keras.layers.Dense(4, "tanh")(given))
    model = keras.Model(given, keras.layers.Dense(1, "sigmoid")(hidden))
    optimizer = hvd.DistributedOptimizer(keras.optimizers.legacy.SGD(0.1, momentum=0.5))
    model.compile(optimizer, "binary_crossentropy", metrics=["accuracy"], **compiling)
    return model


# Horovod's callbacks take this from Keras 3 wherever that is installed, and then fail.
hvd.callbacks.K = tf.keras.backend


def horovods_callbacks():
    return [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=2),
        hvd.callbacks.LearningRateScheduleCallback(0.1, 0.5, start_epoch=2),
    ]


# Each gives the arguments of fit, and those of new_model. `folder` is empty.
CASES = {
    "arrays": lambda folder: (
        {"x": X, "y": Y, "batch_size": 6, "class_weight": {0: 1, 1: 3}, "validation_data": (X, Y)},
        {},
    ),
    "split": lambda folder: (
        {"x": X, "y": Y, "sample_weight": Y + 1, "batch_size": 4, "validation_split": 0.4, "validation_batch_size": 3},
        {"run_eagerly": True},
    ),
    "step counts": lambda folder: (
        {
            "x": dataset().repeat(),
            "steps_per_epoch": 3,
            "initial_epoch": 1,
            "validation_data": dataset().repeat(),
            "validation_steps": 2,
            "validation_freq": 2,
        },
        {},
    ),
    "executions": lambda folder: ({"x": dataset(), "validation_data": (X, Y)}, {"steps_per_execution": 2}),
    "generator": lambda folder: ({"x": generator(), "steps_per_epoch": 3}, {}),
    "sequence": lambda folder: ({"x": Batches(), "shuffle": False, "callbacks": [ActsAlone()]}, {}),
    "early stopping": lambda folder: (
        {
            "x": dataset(),
            "callbacks": [callbacks.EarlyStopping("loss", min_delta=9, patience=1, restore_best_weights=True)],
        },
        {},
    ),
    "Horovod's callbacks": lambda folder: (
        {"x": dataset(), "callbacks": [*horovods_callbacks(), callbacks.TensorBoard(folder)]},
        {},
    ),
    "backup": lambda folder: ({"x": X, "y": Y, "batch_size": 4, "callbacks": [callbacks.BackupAndRestore(folder)]}, {}),
    "backup within an epoch": lambda folder: (
        {"x": dataset(), "callbacks": [callbacks.BackupAndRestore(folder, save_freq=4)]},
        {},
    ),
    "longest": lambda folder: ({"x": dataset()}, {}),
}


def train(name, fit):
    with tempfile.TemporaryDirectory() as folder:
        for more in ([Interruption()], []) if name.startswith("backup") else ([],):
            keras.utils.set_random_seed(0)
            arguments, compiling = CASES[name](folder)
            model, calls = new_model(**compiling), Calls()
            # With the first of these, model.fit's figures are those of all ranks too.
            listeners = [hvd.callbacks.MetricAverageCallback(), *arguments.pop("callbacks", []), calls, *more]
            try:
                history = fit(model, **arguments, epochs=4, callbacks=listeners, verbose=0)
            except InterruptedError:
                continue
    return model, history, calls.calls


def fit_longest(*arguments, **keywords):
    return hvdsafe.keras.fit(*arguments, until="longest", **keywords)


part, parts = map(int, sys.argv[1:] or (0, 1))
for name in list(CASES)[part::parts]:
    expected, expected_history, expected_calls = train(name, keras.Model.fit)
    model, history, calls = train(name, fit_longest if name == "longest" else hvdsafe.keras.fit)
    assert calls == expected_calls, name
    assert (history.epoch, history.params) == (expected_history.epoch, expected_history.params), name
    assert history.history.keys() == expected_history.history.keys(), name
    assert int(model.optimizer.iterations) == int(expected.optimizer.iterations), name
    for key, values in expected_history.history.items():
        np.testing.assert_allclose(history.history[key], values, rtol=1e-5, err_msg=f"{name}: {key}")
    for found, wanted in zip(model.get_weights(), expected.get_weights()):
        np.testing.assert_allclose(found, wanted, rtol=1e-6, err_msg=name)

# The model is left as it was found, for Keras's own methods. Keras itself cannot fit again after BackupAndRestore.
model = new_model()
hvdsafe.keras.fit(model, X, Y, verbose=0)
own = model.evaluate(X, Y, 8, 0)
np.testing.assert_allclose(hvdsafe.keras.evaluate(model, X, Y, 8, return_dict=False), hvd.allreduce(own), rtol=1e-5)
model.fit(X, Y, verbose=0)

# An iterator that is left keeps its threads and batches, and TensorFlow can take a minute to destroy an old one.
gc.collect()
assert not [found for found in gc.get_objects() if issubclass(type(found), tf.data.Iterator)]
print("all cases match", flush=True)
