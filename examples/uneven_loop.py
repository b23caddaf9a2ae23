"""A custom loop that uses every example of uneven shards: mpirun -np 3 python examples/uneven_loop.py"""

import horovod.tensorflow as hvd
import tensorflow as tf

import hvdsafe

hvdsafe.init()

features = tf.random.stateless_normal([100 * hvd.rank(), 4], seed=[hvd.rank(), 0])  # rank 0 has none
shard = tf.data.Dataset.from_tensor_slices((features, tf.reduce_sum(features, 1))).batch(16)
weights = tf.Variable(tf.zeros(4))


@tf.function(reduce_retracing=True)
def train_step(x, y, weight):
    with tf.GradientTape() as tape:
        loss = weight * tf.reduce_mean((tf.linalg.matvec(x, weights) - y) ** 2)
    weights.assign_sub(0.1 * hvd.allreduce(tape.gradient(loss, weights)))
    return hvd.allreduce(loss)


batches = hvdsafe.iterate(shard, until="longest", filler=hvdsafe.filler_like(shard))
for _ in range(3):
    for x, y in batches:
        loss = train_step(x, y, tf.constant(batches.weight(len(x))))
if hvd.rank() == 0:
    print(f"batches by rank {batches.epoch.batches}, final loss {loss:.4f}")
