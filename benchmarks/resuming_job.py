"""A script as a user would write it, which resumes from what `rescue` saved: `resuming_job.py STYLE FAULTS`.

FAULTS is JSON: a list of [kind, rank, step, place], one for each attempt. Rank 0 logs each step that it finishes to
`steps`, and writes the final weights to `weights`.
"""

import json
import os
import signal
import sys
import time

import numpy as np

import hvdsafe
from hvdsafe.launchers.launcher import rank_and_size

STEPS = 30
style, faults = sys.argv[1], json.loads(sys.argv[2])
attempt, rank = int(os.environ.get("HVDSAFE_ATTEMPT", 1)), rank_and_size()[0]


def maybe_fail(step, place):
    kind, *where = faults[attempt - 1] if attempt <= len(faults) else [""]
    if where == [rank, step, place]:
        if kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if kind == "raise":
            raise RuntimeError("a bad batch")
        time.sleep(3600)


def batch(step):
    chance = np.random.RandomState([rank, step])
    return chance.rand(8, 4).astype("float32"), chance.rand(8, 1).astype("float32")


def log(name, value):
    if rank == 0:
        with open(name, "a") as file:
            print(json.dumps(value), file=file)


def torch():
    import horovod.torch as hvd
    import torch

    hvd.init()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    step = 0
    if os.path.exists("saved.pt"):
        saved = torch.load("saved.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    distributed = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    distributed.load_state_dict(optimizer.state_dict())
    hvdsafe.rescue(hvdsafe.savers.torch(lambda: {"model": model, "optimizer": distributed, "step": step}, "saved.pt"))
    while step < STEPS:
        maybe_fail(step, "input")
        inputs, targets = map(torch.from_numpy, batch(step))
        distributed.zero_grad()
        hidden = model[:2](inputs)
        hidden.register_hook(lambda _: maybe_fail(step, "backward"))  # noqa: B023 - it runs within this step
        (model[2](hidden) - targets).square().mean().backward()
        distributed.step()
        step += 1
        log("steps", step)
        maybe_fail(step, "between")
    log("weights", [weight.tolist() for weight in model.parameters()])


def tensorflow():
    import horovod.tensorflow as hvd
    import horovod.tensorflow.keras as hvd_keras
    import tensorflow as tf

    def batches(first):
        for step in range(first, STEPS):
            maybe_fail(step, "input")
            yield batch(step)

    class Between(tf.keras.callbacks.Callback):
        def on_train_batch_end(self, *_, **__):
            log("steps", int(optimizer.iterations))
            maybe_fail(int(optimizer.iterations), "between")

    @tf.custom_gradient
    def fails_backwards(hidden):
        def stall(gradient, step):
            maybe_fail(int(step), "backward")
            return gradient

        step = optimizer.iterations.read_value()
        return hidden, lambda gradient: tf.reshape(tf.py_function(stall, [gradient, step], tf.float32), (-1, 4))

    @tf.function
    def train(inputs, targets):
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = tf.reduce_mean((model.layers[1](fails_backwards(model.layers[0](inputs))) - targets) ** 2)
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))

    hvd.init()
    tf.keras.utils.set_random_seed(0)
    model = tf.keras.Sequential([tf.keras.layers.Dense(4, "tanh", input_shape=[4]), tf.keras.layers.Dense(1)])
    if style == "keras":
        if os.path.exists("saved.h5"):
            model = tf.keras.models.load_model("saved.h5", {"DistributedAdam": tf.keras.optimizers.legacy.Adam})
        optimizer = hvd_keras.DistributedOptimizer(tf.keras.optimizers.legacy.Adam(0.01))
        if os.path.exists("saved.h5"):
            optimizer._create_all_weights(model.trainable_variables)
            optimizer.set_weights(model.optimizer.get_weights())
        model.compile(optimizer, "mse")
        hvdsafe.rescue(hvdsafe.savers.keras(model, "saved.h5"))
        first = int(optimizer.iterations)
        data = tf.data.Dataset.from_generator(lambda: batches(first), (tf.float32,) * 2, ([8, 4], [8, 1]))
        model.fit(data, steps_per_epoch=STEPS - first, verbose=0, callbacks=[Between()])
    else:
        optimizer = tf.keras.optimizers.Adam(0.01, jit_compile=False)
        optimizer.build(model.trainable_variables)
        checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer)
        checkpoint.restore(tf.train.latest_checkpoint("saved"))
        hvdsafe.rescue(hvdsafe.savers.checkpoint(checkpoint, "saved"))
        for inputs, targets in batches(int(optimizer.iterations)):
            train(inputs, targets)
            Between().on_train_batch_end()
    log("weights", [weight.tolist() for weight in model.get_weights()])


if __name__ == "__main__":
    torch() if style == "torch" else tensorflow()
