"""The cost of single calls and of the monitor, beside their baselines. Runs on 2 ranks and prints JSON."""

import json
import os
import random
import time

import horovod.tensorflow as hvd
import numpy as np
import psutil
import tensorflow as tf
from mpi4py import MPI

import hvdsafe
from hvdsafe.adapters import hooks, tf_graphs
from hvdsafe.adapters.tensorflow import _UNREAD_CALL

ROUNDS = 100


def own_monitor():
    wanted = ["hvdsafe.monitor", str(os.getpid())]
    return next(
        process for process in psutil.process_iter(["cmdline"]) if (process.info["cmdline"] or [])[-3:-1] == wanted
    )


def interleaved(cases):
    """Microseconds a call, for each case and round."""
    samples, order = {name: [] for name in cases}, random.Random(0)
    for _ in range(ROUNDS):
        for name, (call, count) in order.sample(list(cases.items()), len(cases)):
            MPI.COMM_WORLD.Barrier()
            began = time.perf_counter()
            for _ in range(count):
                call()
            samples[name].append((time.perf_counter() - began) / count * 1e6)
    return samples


def hook_cases():
    """The real hook and its look-up, around a call that does nothing: a real call's noise would drown them."""

    class Plain:
        def call(self, *arguments):
            pass

    class Function(Plain):
        pass

    class Session(Plain):
        _graph = tf.Graph()

    hooks.watch(Function, "call", tf_graphs.Functions().describe, _UNREAD_CALL)
    hooks.watch(Session, "call", tf_graphs.Sessions().describe, _UNREAD_CALL)
    with Session._graph.as_default():
        fetches = [tf.constant(1), tf.constant(2)]
    plain, function, session = Plain(), Function(), Session()
    return {
        "unhooked": (lambda: plain.call(b"name", [], 0), 2000),
        "function hook": (lambda: function.call(b"name", [], 0), 2000),
        "session hook": (lambda: session.call(None, [], fetches), 2000),
    }


def vote_cases():
    comm, sent, received = MPI.COMM_WORLD.Dup(), np.ones(1), np.ones(1)

    def bare():
        request = comm.Iallreduce(sent, received)
        while not request.Test():
            pass

    with tf.Graph().as_default():
        flags = [tf.compat.v1.placeholder(tf.int32, ()) for _ in range(2)]
        sums = [hvd.allreduce(flag, op=hvd.Sum) for flag in flags]
        session = tf.compat.v1.Session()
    return {
        "agree": (lambda: hvdsafe.agree(True), 200),
        "barrier": (hvdsafe.barrier, 200),
        "Iallreduce": (bare, 200),
        "Session.run": (lambda: session.run(sums, dict.fromkeys(flags, 1)), 5),
    }


def cpu_share_of_a_long_wait():
    if hvd.rank() == 1:
        time.sleep(2)
    began, cpu = time.monotonic(), time.thread_time()
    hvdsafe.barrier()
    return (time.thread_time() - cpu) / (time.monotonic() - began)


def monitor_cost():
    def cpu_seconds():
        tasks = os.listdir(f"/proc/{monitor.pid}/task")
        return sum(int(open(f"/proc/{monitor.pid}/task/{task}/schedstat").read().split()[0]) for task in tasks) / 1e9

    monitor = own_monitor()
    before, began, cpu = monitor.memory_info().rss, time.monotonic(), cpu_seconds()
    for batch in range(1000):
        for _ in range(1000):
            hvdsafe.step(batch=batch)
        time.sleep(0.01)
    share = (cpu_seconds() - cpu) / (time.monotonic() - began)
    return {"monitor_mb": [before / 1e6, monitor.memory_info().rss / 1e6], "monitor_cpu": share}


if __name__ == "__main__":
    hvdsafe.init()
    marks = {"step": (hvdsafe.step, 2000), "step with notes": (lambda: hvdsafe.step(epoch=1, file="a.hdf"), 2000)}
    found = interleaved({**marks, **hook_cases(), **vote_cases()})
    found.update(wait_cpu=cpu_share_of_a_long_wait(), **monitor_cost())
    if hvd.rank() == 0:
        print("RESULT", json.dumps(found), flush=True)
