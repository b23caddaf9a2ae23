"""Keras on shards of uneven and unknown length: mpirun -np 3 python examples/uneven_keras.py"""

import horovod.tensorflow.keras as hvd
import tensorflow as tf

import hvdsafe

hvdsafe.init()

x = tf.random.stateless_normal([200 + 100 * hvd.rank(), 4], seed=[hvd.rank(), 0])
shard = tf.data.Dataset.from_tensor_slices((x, tf.reduce_sum(x, 1))).filter(lambda x, y: y > -2).batch(16).prefetch(4)

tf.keras.utils.set_random_seed(0)  # the same first weights on every rank
model = tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=[4])])
model.compile(hvd.DistributedOptimizer(tf.keras.optimizers.SGD(0.1)), "mse")

stop_early = tf.keras.callbacks.EarlyStopping(min_delta=1e-4)
history = hvdsafe.keras.fit(model, shard, until="longest", epochs=20, validation_data=shard, callbacks=[stop_early])
if hvd.rank() == 0:
    print(f"{len(history.epoch)} epochs, final loss {history.history['val_loss'][-1]:.4f}")
