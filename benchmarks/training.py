"""The CPU time that protection takes during training: python -m benchmarks.training (keras | loop | returnn), 2 ranks.

Step times vary by far more than the effect, so this adds up hvdsafe's own CPU time instead: that of its hooks, of its
threads in the rank, and of its processes. Set against the time that passed, it is the slowdown of a rank that has one
core and needs all of it. As on a GPU, the host spends most of a step waiting.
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
from benchmarks.monitor import helpers, own_threads_cpu, process_cpu
from hvdsafe.adapters import hooks
from hvdsafe.adapters.tensorflow import tf_graphs, tf_hooks

WARM_UP, STEPS = 200, 1800


class Stopwatch:
    """The thread's CPU time in the calls that it wraps."""

    def __init__(self):
        self.seconds = 0.0

    def around(self, call):
        def timed(*arguments, **keywords):
            began = time.thread_time()
            try:
                return call(*arguments, **keywords)
            finally:
                self.seconds += time.thread_time() - began

        return timed


class Meter:
    """Times each call from outside and inside its hook. Every other step has none, and shows what the timing costs."""

    def __init__(self):
        self._steps, self._readings, self._variants = 0, [], []
        self._watches = [(Stopwatch(), Stopwatch()) for _ in range(2)]
        for owner, name, describe in (
            (Context, "call_function", tf_graphs.Functions().describe_by_name),
            (BaseSession, "_do_run", tf_graphs.Sessions().describe_run),
        ):
            original = getattr(owner, name).__wrapped__
            (plain_outside, plain_inside), (outside, inside) = self._watches
            plain = plain_outside.around(plain_inside.around(original))
            hooked = outside.around(hooks.watched(inside.around(original), describe, tf_hooks._UNREAD_CALL))
            self._variants.append((owner, name, [hooks.mark(call, original) for call in (plain, hooked)]))
        self._helpers = helpers()
        atexit.register(self._finish)

    def step(self):
        self._steps += 1
        for owner, name, calls in self._variants:
            setattr(owner, name, calls[self._steps % 2])
        if self._steps in (WARM_UP, STEPS):
            plain, hooked = (outside.seconds - inside.seconds for outside, inside in self._watches)
            helpers_cpu = sum(map(process_cpu, self._helpers))
            self._readings.append((time.monotonic(), 2 * (hooked - plain), own_threads_cpu(), helpers_cpu))

    def _finish(self):
        seconds, *used = (after - before for before, after in zip(*self._readings))
        shares = {name: cpu / seconds for name, cpu in zip(("hooks", "threads", "monitor"), used)}
        if os.environ["OMPI_COMM_WORLD_RANK"] == "0":
            print("RESULT", json.dumps({"step_seconds": seconds / (STEPS - WARM_UP), "shares": shares}), flush=True)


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
    meter = Meter()
    callback = tf.keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: meter.step())
    model.fit(tf.data.Dataset.from_tensors((x, y)).repeat(STEPS), callbacks=[callback], verbose=0)


def loop():
    (model, x, y), optimizer, meter = model_and_batch(), tf.keras.optimizers.SGD(1e-4), Meter()

    @tf.function
    def train_step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))

    for _ in range(STEPS):
        train_step()
        meter.step()


def returnn():
    meter, run = Meter(), BaseSession.run

    def counting_run(session, fetches, *arguments, **keywords):
        if isinstance(fetches, dict) and "optim_op" in fetches:
            meter.step()
        return run(session, fetches, *arguments, **keywords)

    BaseSession.run = counting_run
    with tempfile.TemporaryDirectory() as folder:
        config = (Path(__file__).parents[1] / "examples/returnn.config").read_text().replace("returnn-models", folder)
        config += f"""
horovod_param_sync_time_diff, horovod_param_sync_step, num_epochs, log_verbosity = None, 26, 1, 1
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
