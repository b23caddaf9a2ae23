"""A TF1 loop on uneven shards: mpirun -np 3 python examples/uneven_session.py"""

import horovod.tensorflow as hvd
import tensorflow.compat.v1 as tf

import hvdsafe

tf.disable_eager_execution()
hvdsafe.init()

features = tf.random.stateless_normal([200 + 100 * hvd.rank(), 4], seed=[hvd.rank(), 0])
iterator = tf.data.make_initializable_iterator(tf.data.Dataset.from_tensor_slices(features).batch(16))
x = iterator.get_next()
weights = tf.Variable(tf.zeros(4))
loss = tf.reduce_mean((tf.linalg.matvec(x, weights) - tf.reduce_sum(x, 1)) ** 2)
train_op = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.1)).minimize(loss)

with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for _ in range(3):
        session.run(iterator.initializer)
        for feed in hvdsafe.iterate(hvdsafe.session_batches(session, x)):  # in place of catching OutOfRangeError
            _, value = session.run([train_op, loss], feed)
if hvd.rank() == 0:
    print(f"final loss {value:.4f}")
