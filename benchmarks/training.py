"""Step times with and without protection: python -m benchmarks.training (keras | loop | returnn), on 2 ranks.

Separate runs differ by more than the effect, so one run switches every few steps between protection and two plain
phases. In those, the hooks are taken out and the monitor is stopped. As on a GPU, the host spends most of a step
waiting: computing on the CPUs that Horovod also spins on makes blocks differ by 10%, which hides everything.
"""

import atexit
import json
import os
import runpy
import sys
import tempfile
import time
from pathlib import Path

import horovod.tensorflow.keras as hvd_keras
import tensorflow as tf
from horovod import tensorflow as hvd
from tensorflow.python.client.session import BaseSession
from tensorflow.python.eager.context import Context

import hvdsafe
from benchmarks.calls import own_monitor

BLOCK, ROUNDS, WARM_UP = 26, 200, 50
MODES = ("plain", "protected", "plain again")
STEPS = WARM_UP + BLOCK * len(MODES) * ROUNDS + 1


class Switch:
    def __init__(self):
        self._hooks = [
            (owner, name, getattr(owner, name))
            for owner, name in ((Context, "call_function"), (BaseSession, "_do_run"))
        ]
        self._monitor, self._steps, self._began, self._mode = own_monitor(), -WARM_UP, 0.0, None
        self.seconds = {mode: [] for mode in MODES}
        atexit.register(self._finish)

    def step(self):
        if self._steps >= 0 and self._steps % BLOCK == 0 and self._steps < STEPS - WARM_UP:
            if self._mode:
                self.seconds[self._mode].append((time.perf_counter() - self._began) / (BLOCK - 1))
            turn, place = divmod(self._steps // BLOCK, len(MODES))
            self._mode = MODES[(turn + place) % len(MODES)]  # each round in another order
            self._protect(self._mode == "protected" or turn == ROUNDS)
        elif self._steps % BLOCK == 1:  # the first step pays for all the timers of a monitor that was just resumed
            self._began = time.perf_counter()
        self._steps += 1

    def _protect(self, is_on):
        for owner, name, hook in self._hooks:
            setattr(owner, name, hook if is_on else hook.__wrapped__)
        self._monitor.resume() if is_on else self._monitor.suspend()

    def _finish(self):
        self._protect(True)
        if os.environ["OMPI_COMM_WORLD_RANK"] == "0":
            print("RESULT", json.dumps(self.seconds), flush=True)


def wait_for_device(values):
    waited = tf.numpy_function(lambda: time.sleep(0.007) or True, [], tf.bool)
    with tf.control_dependencies([waited]):
        return tf.identity(values)


def model_and_batch():
    layers = [tf.keras.layers.Lambda(wait_for_device), tf.keras.layers.Dense(8, "relu"), tf.keras.layers.Dense(1)]
    return tf.keras.Sequential(layers), tf.ones([8, 8]), tf.ones([8, 1])


def keras():
    model, x, y = model_and_batch()
    model.compile(hvd_keras.DistributedOptimizer(tf.keras.optimizers.SGD(1e-4)), "mse")
    switch = Switch()
    callback = tf.keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: switch.step())
    model.fit(tf.data.Dataset.from_tensors((x, y)).repeat(STEPS), callbacks=[callback], verbose=0)


def loop():
    (model, x, y), optimizer, switch = model_and_batch(), tf.keras.optimizers.SGD(1e-4), Switch()

    @tf.function
    def train_step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))

    for _ in range(STEPS):
        train_step()
        switch.step()


def returnn():
    switch, run = Switch(), BaseSession.run

    def counting_run(session, fetches, *arguments, **keywords):
        if isinstance(fetches, dict) and "optim_op" in fetches:
            switch.step()
        return run(session, fetches, *arguments, **keywords)

    BaseSession.run = counting_run
    with tempfile.TemporaryDirectory() as folder:
        config = (Path(__file__).parents[1] / "examples/returnn.config").read_text().replace("returnn-models", folder)
        config += f"""
horovod_param_sync_time_diff, horovod_param_sync_step, num_epochs, log_verbosity = None, {BLOCK}, 1, 1
train = {{"class": "DummyDataset", "input_dim": 9, "output_dim": 2, "num_seqs": {STEPS + 10}, "seq_len": 10}}
dev, max_seqs, batching = None, 1, "default"
from benchmarks.training import wait_for_device
network["device"] = {{"class": "eval", "from": "data", "eval": lambda source, **_: wait_for_device(source(0))}}
network["conv"]["from"] = "device"
"""
        Path(folder, "config").write_text(config)
        sys.argv = ["returnn", f"{folder}/config"]
        runpy.run_module("returnn", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    hvdsafe.init()
    {"keras": keras, "loop": loop, "returnn": returnn}[sys.argv[1]]()
