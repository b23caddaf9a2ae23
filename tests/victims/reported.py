"""Programs whose reports must say more than which rank hangs."""

import multiprocessing
import os
import subprocess
import sys
import time

from common import get_going, main, rank, train

import hvdsafe
from hvdsafe.drill.faults import block_for_ever


def load(index):
    if index == 2:
        open("dead-mount").close()  # a FIFO without a writer blocks as such a file does
    return index


def waits_for_a_worker(start_method):
    get_going()
    if rank == 1:
        os.mkfifo("dead-mount")
        with multiprocessing.get_context(start_method).Pool(3) as pool:
            pool.map(load, range(3))
    train()


def reads_from_a_command():
    command = subprocess.Popen(["sleep", "600"], stdout=subprocess.PIPE)
    get_going()
    if rank == 1:
        command.stdout.readline()
    train()


class BlocksWhenDropped:
    def __del__(self, sleep=time.sleep):
        sleep(600)


def blocks_as_python_is_torn_down():
    get_going()
    if rank == 1:
        sys.modules["__main__"].kept = BlocksWhenDropped()


def recovers_alone_from_an_error():
    import horovod.tensorflow as hvd
    import tensorflow.compat.v1 as tf

    tf.disable_eager_execution()
    hvdsafe.init()
    rows, step = tf.placeholder(tf.int64, []), tf.train.get_or_create_global_step()
    loss = tf.reduce_mean(tf.random.uniform(tf.stack([rows, 1024])) * tf.get_variable("weight", initializer=1.0)) ** 2
    descend = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.01)).minimize(loss, step)
    hooks = [hvd.BroadcastGlobalVariablesHook(0)]
    while True:
        try:
            with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
                for index in range(9):
                    session.run(descend, {rows: 2**40 if (rank, index) == (1, 5) else 8})
        except tf.errors.OpError:
            continue


def loop_with_an_optimizer():
    import horovod.tensorflow as hvd
    import tensorflow as tf

    hvdsafe.init()
    weight, optimizer = tf.Variable(1.0), tf.keras.optimizers.SGD()
    optimizer.iterations.assign(1000)  # as from a checkpoint
    for index in range(9):
        if (rank, index) == (1, 5):
            block_for_ever()
        optimizer.apply_gradients([(hvd.allreduce(tf.ones([])), weight)])


def stops_early_on_rank_0():
    import horovod.tensorflow.keras as hvd
    import numpy as np
    from tensorflow import keras

    hvdsafe.init()
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.legacy.SGD()), "mse")
    callbacks = [keras.callbacks.EarlyStopping("loss", min_delta=1e9, patience=2)] * (rank == 0)
    model.fit(np.ones((8, 4)), np.ones(8), batch_size=2, epochs=9, callbacks=callbacks)


def hangs_in_a_compiled_step():
    import horovod.tensorflow as hvd
    import tensorflow as tf

    def read(step):
        if (rank, step) == (1, 3):
            block_for_ever()
        return 1.0

    @tf.function
    def train_step(step):
        return hvd.allreduce(tf.py_function(read, [step], tf.float32), name="loss_of_the_batch")

    hvdsafe.init()
    for step in range(5):
        print(f"\r{step}/5 [==>...]", end="", flush=True)
        train_step(tf.constant(step))


def fails_with_markup(markup):
    get_going()
    for _ in range(80):
        time.sleep(0.03)
        train(1)
    hvdsafe.step(file=markup)
    with hvdsafe.section(markup):
        if rank == 1:
            time.sleep(1)
            raise ValueError(markup)
        train()


class Loader:
    def __next__(self):
        return multiprocessing.Queue().get()


def waits_for_its_own_loader():
    get_going()
    if rank == 1:
        next(Loader())
    train()


if __name__ == "__main__":
    main()
