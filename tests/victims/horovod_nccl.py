"""A job on Horovod's NCCL ops in which one thing happens: `python horovod_nccl.py trains WAY EVENT RANK`.

WAY is "torch", "function" for a tf.function, or "session". It needs the simulator.
"""

import ctypes
import time

from common import LONG, main, rank, tell

import hvdsafe
from hvdsafe.drill.faults import block_for_ever

EVENT_STEP, STEPS = 5, 10
gpu = ctypes.CDLL("libcuda.so.1")


# Each way returns its step, which takes the name of its collective and calls `at_input` as it takes its batch.


def with_torch(at_input):
    import horovod.torch as hvd
    import torch

    hvdsafe.init()
    torch.cuda.set_device(rank)
    model = torch.nn.Linear(64, 64, bias=False).cuda()
    hvd.broadcast_parameters(model.state_dict(), 0)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model.named_parameters())
    batches = iter(torch.utils.data.DataLoader(range(STEPS), collate_fn=lambda _: (at_input(), torch.ones(4, 64))[1]))

    def step(name):
        optimizer.zero_grad()
        loss = model(next(batches).cuda()).sum()
        loss.backward()
        optimizer.step()
        hvd.allreduce(loss.detach(), name=name).item()

    return step


def with_function(at_input):
    import horovod.tensorflow as hvd
    import tensorflow as tf

    def generate():
        while True:
            at_input()
            yield [1.0] * 64

    @tf.function
    def step(batch, name):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight * batch)
        weight.assign_sub(hvd.allreduce(tape.gradient(loss, weight), name=name))
        return loss

    hvdsafe.init()
    tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[rank], "GPU")
    weight, batches = tf.Variable(tf.ones(64)), iter(tf.data.Dataset.from_generator(generate, tf.float32, [64]))
    return lambda name: step(next(batches), name).numpy()


def with_session(at_input):
    """As RETURNN does it: the session picks the GPU, each batch is fed, and eager mode never starts."""
    import horovod.tensorflow as hvd
    import tensorflow.compat.v1 as tf

    def step(name):
        at_input()
        session.run([loss, updates[name]], {batch: [1.0] * 64})

    tf.disable_eager_execution()
    hvdsafe.init()
    session = tf.Session(config=tf.ConfigProto(gpu_options=tf.GPUOptions(visible_device_list=str(rank))))
    weight, batch = tf.Variable(tf.ones(64)), tf.placeholder(tf.float32, [64])
    loss = tf.reduce_sum(weight * batch)
    (gradient,) = tf.gradients(loss, weight)
    updates = {name: weight.assign_sub(hvd.allreduce(gradient, name=name)) for name in ("usual", "other")}
    session.run(weight.initializer)
    return step


def backlog():
    for _ in range(int(LONG / 0.1)):
        gpu.simulate_work(rank, 100)


ACTS = {
    "hung_kernel": lambda: gpu.simulate_hung_compute_stream(rank),
    "stuck": block_for_ever,
    "silent_network": gpu.simulate_silent_network,
    "network_error": gpu.simulate_network_error,
    "lost_gpu": lambda: gpu.simulate_lost_gpu(rank),
    "backlog": backlog,
}


def trains(way, event, on):
    def happens(name, step):
        is_due = (event, rank, step) == (name, int(on), EVENT_STEP)
        if is_due:
            tell(f"event: {event} on rank {rank} at {time.time():.3f}")
        return is_due

    batches_taken = iter(range(2 * STEPS))
    step = globals()[f"with_{way}"](lambda: happens("loader", next(batches_taken)) and block_for_ever())
    for number in range(STEPS):
        if event in ACTS and happens(event, number):
            ACTS[event]()
        step("other" if happens("other_name", number) else "usual")
    assert ctypes.c_long.in_dll(ctypes.CDLL(None), "simulated_nccl_kernels").value >= STEPS


main()
