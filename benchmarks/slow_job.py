"""A training job in which one rank may be slow: `slow_job.py SETTINGS`, with the settings as JSON. It runs until the
file `stop` exists, and writes the time at which the slowness began to `onset`."""

import json
import os
import random
import sys
import threading
import time
from types import SimpleNamespace

import hvdsafe
from hvdsafe.launchers.launcher import rank_and_size

DEFAULTS = {
    "style": "mpi",  # or eager, function, keras, session, torch
    "place": "python",  # where the step's time goes; or input, compute, hidden
    "step": 0.05,
    "slow_rank": None,  # or "all"
    "factor": 1.2,
    "onset": 0,  # the step
    "recovery": None,
    "unevenness": 0.0,  # each rank's steps vary at random by up to this share
    "validates_every": None,  # steps; rank 0 then works alone for `validation` steps' time
    "validation": 10,
    "seed": 0,
}
job = SimpleNamespace(**{**DEFAULTS, **json.loads(sys.argv[1])})
rank = rank_and_size()[0]
chance = random.Random(f"{job.seed} {rank}")
steps_done = 0
has_trained = threading.Event()


def length():
    """Of this rank's next step, in units of the usual one."""
    is_in_spell = steps_done >= job.onset and (job.recovery is None or steps_done < job.recovery)
    factor = job.factor if is_in_spell and job.slow_rank in (rank, "all") else 1.0
    return factor * (1 + chance.uniform(-job.unevenness, job.unevenness))


def spend(place):
    if job.place == place:
        time.sleep(job.step * length())


def end_step(validate=lambda: time.sleep(job.step)):
    """Returns whether to go on, on which all ranks agree."""
    global steps_done
    steps_done += 1
    if rank == 0 and steps_done == max(job.onset, 1):
        with open("onset", "w") as file:
            file.write(str(time.time()))
    if rank == 0 and job.validates_every and steps_done % job.validates_every == 0:
        for _ in range(job.validation):
            validate()
    return steps_done % 10 or hvdsafe.agree(not os.path.exists("stop"))


def mpi():
    hvdsafe.init(backend="mpi")
    while end_step():
        spend("python")
        hvdsafe.barrier("gradients")


def torch():
    import horovod.torch as hvd
    import torch

    class Data(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                spend("input")
                yield torch.ones(4)

    hvdsafe.init()
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.01), model.named_parameters())
    for batch in torch.utils.data.DataLoader(Data()):
        spend("python")
        optimizer.zero_grad()
        output = model(batch)
        output.register_hook(lambda _: spend("compute"))
        output.sum().backward()
        optimizer.step()
        hvd.allreduce(output.detach())
        if not end_step():
            break


def tensorflow():
    import horovod.tensorflow as hvd
    import horovod.tensorflow.keras as hvd_keras
    import numpy as np
    import tensorflow as tf

    def generate():
        while not has_trained.is_set():
            spend("input")
            yield np.ones((1, 4), "float32"), np.ones((1, 1), "float32")

    def multiply(millis):
        """By the clock, since on shared cores 20% more multiplications take far less than 20% longer."""
        until = tf.timestamp() + tf.cast(millis, tf.float64) / 1000
        (product,) = tf.while_loop(
            lambda _: tf.timestamp() < until,
            lambda matrix: [tf.tanh(matrix @ matrix)],
            [tf.ones((256, 256))],
            parallel_iterations=1,
        )
        return tf.reduce_mean(product)

    def work(millis):
        """Takes its time inside the graph. Nothing shows the time of `hidden`, which a native op sleeps away."""
        if job.place == "hidden":
            pauses = tf.raw_ops.SleepDataset(
                input_dataset=tf.data.Dataset.from_tensors(0.0)._variant_tensor,
                sleep_microseconds=tf.cast(millis, tf.int64) * 1000,
                output_types=[tf.float32],
                output_shapes=[[]],
            )
            return tf.raw_ops.DatasetToSingleElement(dataset=pauses, output_types=[tf.float32], output_shapes=[[]])[0]
        return multiply(millis) if job.place == "compute" else tf.constant(0.0)

    def amount():
        return np.int32(round(1000 * job.step * length()))

    if job.style == "session":
        tf.compat.v1.disable_eager_execution()
    hvdsafe.init()
    tf.config.threading.set_intra_op_parallelism_threads(1)
    data = tf.data.Dataset.from_generator(generate, (tf.float32, tf.float32), ([1, 4], [1, 1]))
    if job.style == "keras":

        class Between(tf.keras.callbacks.Callback):
            def on_train_batch_end(self, *_, **__):
                spend("python")
                self.model.stop_training = not end_step()

        model = tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=[4])])
        model.compile(hvd_keras.DistributedOptimizer(tf.keras.optimizers.legacy.SGD()), "mse")
        model.fit(data.prefetch(1), steps_per_epoch=10**6, verbose=0, callbacks=[Between()])
        return
    if job.style == "session":  # as in RETURNN, a run of its own asks whether all ranks have data
        millis, session = tf.compat.v1.placeholder(tf.int32, []), tf.compat.v1.Session()
        has_data, local = hvd.allreduce(millis, name="has_data"), work(millis) + tf.cast(millis, tf.float32)
        train = hvd.allreduce(local, name="gradient")
        while end_step(lambda: session.run(local, {millis: amount()})):
            spend("python")
            session.run(has_data, {millis: 1})
            session.run(train, {millis: amount()})
        return
    local = tf.function(work)
    compiled = tf.function(lambda millis: hvd.allreduce(work(millis)))
    for _ in data:
        spend("python")
        if job.style == "function":
            compiled(tf.constant(amount()))
        else:
            value = local(tf.constant(amount()))
            for _ in range(3):
                hvd.allreduce(value)
        if not end_step(lambda: local(tf.constant(amount())) if job.place == "compute" else time.sleep(job.step)):
            break


if __name__ == "__main__":
    {"mpi": mpi, "torch": torch}.get(job.style, tensorflow)()
    # TensorFlow hangs at exit if its prefetch thread is still in the generator then.
    has_trained.set()
    time.sleep(1.0)
