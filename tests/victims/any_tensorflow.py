"""Programs that run on every TensorFlow from 1.14 on."""

import contextlib
import ctypes
import os
import sys
import time

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf
from common import LONG, main, rank, tell

import hvdsafe
from hvdsafe.drill.faults import block_for_ever, compute
from hvdsafe.drill.trainers import allreduce_step
from hvdsafe.record import layout
from hvdsafe.record.writer import recorder

v1 = tf.compat.v1


def validate(step):
    """Mostly asleep in the framework, so that only its finished calls show that the rank works."""
    deadline = time.monotonic() + LONG
    while rank == 0 and time.monotonic() < deadline:
        step()


def nap(*_):
    time.sleep(0.3)
    return np.float32(1)


def examples(hangs):
    def generate():
        for index in range(20):
            if hangs and (rank, index) == (1, 8):
                block_for_ever()
            yield [[1.0]], [[1.0]]

    return tf.data.Dataset.from_generator(generate, (tf.float32, tf.float32), ([1, 1], [1, 1]))


def sessions_with_validation_and_votes():
    v1.disable_eager_execution()
    hvdsafe.init()
    cuda = ctypes.CDLL("libcuda.so.1")
    cuda.cuInit(0)
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
    batch = v1.data.make_one_shot_iterator(tf.data.Dataset.range(3 + rank)).get_next()
    gradients, score = hvd.allreduce(tf.cast(batch, tf.float32)), v1.py_func(nap, [], tf.float32)
    # As a queue runner does. That must count as a call, and as no collective.
    words = recorder.thread.slot.words
    v1.Session().make_callable(score)()
    assert (words[layout.LOCAL_CALLS], words[layout.COLLECTIVES]) == (1, 0)
    with v1.train.MonitoredTrainingSession() as session:
        steps = [session.run(gradients, {batch: index}) for index in hvdsafe.iterate(range(3 + rank))]
        assert steps == [0, 1, 2]
        validate(lambda: session.run(score))
        hvdsafe.barrier("validated", timeout=60)
    began = time.monotonic()
    cuda.simulate_kernel(0, True, 300)
    hvdsafe.cuda_synchronize(30)
    assert time.monotonic() - began >= 0.3


def functions_validate_then_hang():
    v1.enable_eager_execution()
    hvdsafe.init()

    def maybe_hang(hangs):
        return block_for_ever() if hangs else 1.0

    inner = tf.function(lambda hangs: hvd.allreduce(tf.py_function(maybe_hang, [hangs], tf.float32)), autograph=False)
    train = tf.function(lambda hangs: inner(hangs) + 1, autograph=False)
    score = tf.function(lambda: tf.py_function(nap, [], tf.float32), autograph=False)
    for _ in range(3):
        train(tf.constant(False))
    validate(score)
    hvd.allreduce(tf.ones(1))
    tell("validated")
    train(tf.constant(rank == 1))


def session_filters_for_ever():
    v1.disable_eager_execution()
    hvdsafe.init()
    passing = tf.data.Dataset.range(10**12).filter(lambda index: index < (3 if rank == 1 else 9))
    step, session = hvd.allreduce(v1.data.make_one_shot_iterator(passing).get_next()), v1.Session()
    for _ in range(5):
        session.run(step)


def eager_iterator_hangs():
    v1.enable_eager_execution()
    hvdsafe.init()
    for features, _ in examples(hangs=True):
        hvd.allreduce(features)


def graph_mode_keras_validates_then_hangs():
    import horovod.tensorflow.keras as hvd_keras

    v1.disable_eager_execution()
    hvdsafe.init()
    optimizers = getattr(tf.keras.optimizers, "legacy", tf.keras.optimizers)
    model = tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=[1])])
    model.compile(hvd_keras.DistributedOptimizer(optimizers.SGD()), "mse")
    data = np.ones((4, 1), "float32")
    model.fit(data, data, batch_size=1, verbose=0)
    score = v1.keras.backend.function([], [v1.py_func(nap, [], tf.float32)])
    validate(lambda: score([]))
    model.train_on_batch(data, data)
    tell("validated")
    hang = v1.keras.backend.function([], [v1.py_func(block_for_ever, [], tf.float32)])

    class Hangs(tf.keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.epoch = epoch

        def on_train_batch_begin(self, batch, logs=None):
            if (rank, self.epoch, batch) == (1, 1, 3):
                hang([])

    model.fit(data, data, batch_size=1, epochs=2, verbose=0, callbacks=[Hangs()])


def estimator_without_input():
    hvdsafe.init()

    def model(features, labels, mode):
        loss = tf.reduce_sum((features * v1.get_variable("weight", []) - labels) ** 2)
        optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(0.1))
        return tf.estimator.EstimatorSpec(
            mode, loss=loss, train_op=optimizer.minimize(loss, v1.train.get_global_step())
        )

    estimator = tf.estimator.Estimator(model, model_dir=f"model-{rank}")
    estimator.train(lambda: examples(hangs=True), hooks=[hvd.BroadcastGlobalVariablesHook(0)])


def devices_are_chosen_after_init(path):
    if path == "no mpi4py":
        sys.modules["mpi4py"] = None
    hvdsafe.init()
    config = tf.config.experimental
    config.set_visible_devices([], "GPU")
    # Without a GPU, it takes this to raise if the devices have been set up.
    config.set_virtual_device_configuration(
        config.list_physical_devices("CPU")[0], [config.VirtualDeviceConfiguration()] * 2
    )
    tf.config.threading.set_intra_op_parallelism_threads(1)
    train = allreduce_step(hvd)
    train()
    assert hvdsafe.agree(rank == 0).out_of_data == (1,)
    train()
    tell("trained")
    if rank == 1:
        block_for_ever()
    train()


def late_for_the_first_barrier_without_mpi4py():
    sys.modules["mpi4py"] = None
    hvdsafe.init()
    if rank == 1:
        block_for_ever()
    hvdsafe.barrier(timeout=4)


def imported_before_protect():
    from horovod.tensorflow import init

    sys.modules["__main__"].init = init
    hvdsafe.protect()
    sys.modules["__main__"].init()
    hvdsafe.barrier()
    tell("protected")


def mpi_errors_stay_fatal():
    dups = ctypes.CDLL(os.environ["LD_PRELOAD"])
    hvdsafe.init()
    from mpi4py import MPI

    tell("fatal communicators:", ctypes.c_int.in_dll(dups, "fatal_duplicates").value > 0)
    with contextlib.suppress(MPI.Exception):
        MPI.COMM_WORLD.send(1, dest=99)


def hooks_do_not_fit(used):
    from tensorflow.python.client.session import BaseSession

    from hvdsafe.adapters.tensorflow import tf_graphs

    def misfit():
        raise AttributeError("as if TensorFlow had changed")

    tf_graphs.Sessions = misfit
    del BaseSession._Callable, BaseSession._make_callable_from_options  # as in a version that has none
    v1.disable_eager_execution() if used == "used" else v1.enable_eager_execution()
    hvdsafe.init()
    train = allreduce_step(hvd)
    for _ in range(3):
        train()
        hvdsafe.step()
    if rank == 0:
        compute(LONG)
    train()
    tell("survived")
    if rank == 1:
        block_for_ever()
    train()


def keras_optimizer():
    hvdsafe.init()
    import horovod.tensorflow.keras as hvd_keras

    for _ in range(2):
        hvd_keras.DistributedOptimizer(tf.keras.optimizers.SGD())


def process_sets():
    try:
        hvdsafe.init(process_sets=[object()])
    except hvdsafe.UsageError as error:
        tell(error)


main()
