"""The cost of single calls, beside their baselines, as JSON.

Alone, and given the peer's Python, it times marks and hooks. On 2 ranks it times votes.
"""

import json
import random
import subprocess
import sys
import time

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf
from mpi4py import MPI
from tensorflow.python.eager.context import context

import hvdsafe
from hvdsafe.adapters import hooks
from hvdsafe.adapters.tensorflow import tf_graphs
from hvdsafe.adapters.tensorflow.tf_hooks import _UNREAD_CALL

ROUNDS = 100


def interleaved(cases, before_each=bool):
    """For each case, what it returned in each round."""
    samples, order = {name: [] for name in cases}, random.Random(0)
    for _ in range(ROUNDS):
        for name in order.sample(list(cases), len(cases)):
            before_each()
            samples[name].append(cases[name]())
    return samples


def in_a_loop(call, count=2000):
    """The mean microseconds of a call."""

    def measure():
        began = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - began) / count * 1e6

    return measure


def hook_cases():
    """The real hook and its look-up, around a call that does nothing: a real call's noise would drown them."""

    traced = tf.function(lambda: tf.constant(1) + 1).get_concrete_function()
    traced()
    name = traced.name

    class Plain:
        def call(self, *arguments):
            pass

    class Function(Plain):
        # A graph that cannot be read would begin a timed step that never ends, and every call would be timed.
        has_function, get_function_def = context().has_function, context().get_function_def
        kept = traced  # or TensorFlow would forget it

    class Session(Plain):
        _graph = tf.Graph()

    hooks.watch(Function, "call", tf_graphs.Functions().describe_by_name, _UNREAD_CALL)
    hooks.watch(Session, "call", tf_graphs.Sessions().describe_run, _UNREAD_CALL)
    with Session._graph.as_default():
        fetches = [tf.constant(1), tf.constant(2)]
    plain, function, session = Plain(), Function(), Session()
    return {
        "unhooked": in_a_loop(lambda: plain.call(name, [], 0)),
        "function hook": in_a_loop(lambda: function.call(name, [], 0)),
        "session hook": in_a_loop(lambda: session.call(None, [], fetches)),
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
        "agree": in_a_loop(lambda: hvdsafe.agree(True), 300),
        "barrier": in_a_loop(hvdsafe.barrier, 300),
        "Iallreduce": in_a_loop(bare, 300),
        "Session.run": in_a_loop(lambda: session.run(sums, dict.fromkeys(flags, 1)), 30),
    }


def cpu_share_of_a_long_wait():
    if hvd.rank() == 1:
        time.sleep(2)
    began, cpu = time.monotonic(), time.thread_time()
    hvdsafe.barrier()
    return (time.thread_time() - cpu) / (time.monotonic() - began)


def marks_and_hooks(peer_python):
    command = [peer_python, "benchmarks/peer_heartbeat.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as peer:

        def heartbeats():
            peer.stdin.write("\n")
            return [float(word) for word in next(line for line in peer.stdout if line.startswith("ROUND")).split()[1:]]

        with hvdsafe.section("the peer starts", timeout="5m"):
            peer_mb = heartbeats()[1]
        marks = {
            "heartbeat": lambda: heartbeats()[0],
            "step": in_a_loop(hvdsafe.step),
            "step with notes": in_a_loop(lambda: hvdsafe.step(epoch=1, file="a.hdf")),
        }
        found = interleaved({**marks, **hook_cases()})
        peer.communicate(timeout=30)
    return {**found, "peer_mb": peer_mb}


def votes():
    found = interleaved(vote_cases(), before_each=MPI.COMM_WORLD.Barrier)
    found["mpi"] = MPI.get_vendor()[0]
    return {**found, "wait_cpu": cpu_share_of_a_long_wait()}


if __name__ == "__main__":
    hvdsafe.init()
    result = marks_and_hooks(sys.argv[1]) if hvd.size() == 1 else votes()
    if hvd.rank() == 0:
        print("RESULT", json.dumps(result), flush=True)
