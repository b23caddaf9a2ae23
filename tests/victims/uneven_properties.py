"""Runs on every rank. All draw the same seeded cases, and check each loop against a model of it."""

import random
import threading

import horovod.tensorflow as hvd
import tensorflow as tf
from mpi4py import MPI

import hvdsafe

hvdsafe.init()
rank, size, world = hvd.rank(), hvd.size(), MPI.COMM_WORLD


def shard(length, fails_at):
    for index in range(length):
        if index == fails_at:
            raise KeyError(index)
        yield index


def check_lockstep(draw):
    lengths, until = [draw.randrange(6) for _ in range(size)], draw.choice(["shortest", "longest"])
    event, who, when = draw.choice([None, "error", "break", "stop"]), draw.randrange(size), draw.randrange(5)
    expected, raises = (min if until == "shortest" else max)(lengths), False
    if event == "error" and when < lengths[who] and when <= expected:
        expected, raises = when, True
    elif event in ("break", "stop"):
        expected = min(expected, when + 1)
    loop = hvdsafe.iterate(shard(lengths[rank], when if (event, who) == ("error", rank) else None), until=until)
    seen, error = [], None
    try:
        for batch in loop:
            seen.append(batch)
            assert abs(world.allreduce(loop.weight(rank + 1)) - size) < 1e-9
            if who == rank and len(seen) == when + 1:
                if event == "break":
                    break
                if event == "stop":
                    loop.stop()
    except (KeyError, hvdsafe.PeerError) as caught:
        error = type(caught)
    assert seen == [index if index < lengths[rank] else None for index in range(expected)]
    assert error == ((KeyError if rank == who else hvdsafe.PeerError) if raises else None)
    assert loop.epoch.batches == {member: min(length, expected) for member, length in enumerate(lengths)}
    assert world.allgather(loop.epoch) == [loop.epoch] * size


def check_multiples(draw):
    lengths, until = [draw.randrange(12) for _ in range(size)], draw.choice(["shortest", "longest"])
    multiple, who, when = draw.randrange(2, 5), draw.randrange(2 * size), draw.randrange(1, 8)
    expected = min(lengths) // multiple if until == "shortest" else -(-max(lengths) // multiple)
    expected = multiple * (min(expected, -(-when // multiple)) if who < size else expected)
    batches = iter(range(lengths[rank]))
    loop, seen = hvdsafe.iterate(batches, until=until, multiple_of=multiple), []
    for batch in loop:
        seen.append(batch)
        if (who, when) == (rank, len(seen)):
            loop.stop()
    assert seen == [index if index < lengths[rank] else None for index in range(expected)]
    assert loop.epoch.batches == {member: min(length, expected) for member, length in enumerate(lengths)}
    rest = [batch for batch in hvdsafe.iterate(batches, until="longest") if batch is not None]
    assert rest == list(range(expected, lengths[rank]))


def check_periodic(draw):
    lengths, until = [draw.randrange(12) for _ in range(size)], draw.choice(["shortest", "longest"])
    every, leaver, syncs = draw.choice([1, 3, 5, "0.01ms", "1h"]), draw.randrange(3 * size), []
    loop = hvdsafe.iterate(
        range(lengths[rank]), until=until, every=every, sync=lambda: syncs.append(world.allreduce(1))
    )
    used = 0
    for _ in loop:
        used += 1
        if rank == leaver and used == 2:
            break
    assert loop.epoch.batches[rank] == used
    assert world.allgather((len(syncs), loop.epoch)) == [(len(syncs), loop.epoch)] * size
    if not loop.epoch.stopped_by:
        assert syncs and (used == lengths[rank] or until == "shortest")


def check_votes(draw):
    data, errors, stops = ([draw.random() < chance for _ in range(size)] for chance in (0.8, 0.1, 0.1))
    agreed = hvdsafe.agree(data[rank], error=errors[rank], stop=stops[rank])
    assert agreed.out_of_data == tuple(member for member in range(size) if not data[member])
    assert agreed.errors == tuple(member for member in range(size) if errors[member])
    assert agreed.stops == tuple(member for member in range(size) if stops[member])
    assert bool(agreed) == (all(data) and not any(errors + stops)) and agreed.any_data == any(data)


def check_votes_from_a_tf_data_thread():
    threads = set()

    def generate():
        for batch in hvdsafe.iterate(range(20 + 5 * rank)):
            threads.add(threading.get_ident())
            yield batch

    dataset = tf.data.Dataset.from_generator(generate, output_signature=tf.TensorSpec([], tf.int32)).prefetch(
        1 + 3 * rank
    )
    steps = sum(hvdsafe.barrier("step") or 1 for _ in dataset)
    assert steps == 20 and threading.get_ident() not in threads


for seed in range(150):
    for check in (check_lockstep, check_multiples, check_periodic, check_votes):
        check(random.Random(seed))
check_votes_from_a_tf_data_thread()
print("all cases hold", flush=True)
