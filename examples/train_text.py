"""Learns to predict the next byte of text files. The files are dealt out to the ranks, so the shards are uneven.

mpirun -np 3 python examples/train_text.py [FOLDER] [--hang-rank 1]
"""

import argparse
import os
import threading
from pathlib import Path

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf

import hvdsafe

CONTEXT, BATCH = 8, 512

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", type=Path, default=Path(os.__file__).parent, help="default: Python's library")
parser.add_argument("--files", type=int, default=9, help="how many of its files to read")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--hang-rank", type=int, help="this rank hangs in a TensorFlow op in the last epoch")
args = parser.parse_args()
files = sorted(path for path in args.folder.glob("[!_.]*") if path.is_file())[: args.files]
if not files:
    parser.error(f"there are no files in {args.folder}")

hvdsafe.init()  # in place of hvd.init()


def batches():
    for path in files[hvd.rank() :: hvd.size()]:
        text = np.frombuffer(path.read_bytes(), np.uint8).astype(np.int32)
        for start in range(0, len(text) - BATCH - CONTEXT, BATCH):
            yield (
                path.name,
                np.lib.stride_tricks.sliding_window_view(text[start : start + BATCH + CONTEXT], CONTEXT + 1),
            )


tf.keras.utils.set_random_seed(0)  # the same first weights on every rank
layers = tf.keras.layers
model = tf.keras.Sequential(
    [layers.Embedding(256, 16, input_length=CONTEXT), layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(256)]
)
optimizer = tf.keras.optimizers.Adam(0.005)


def never_return(windows):
    threading.Event().wait()


@tf.function
def train_step(windows, hang):
    if hang:
        windows = tf.ensure_shape(tf.numpy_function(never_return, [windows], windows.dtype), windows.shape)
    with tf.GradientTape() as tape:
        logits = model(windows[:, :-1])
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(windows[:, -1], logits))
    gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables))
    return loss


for epoch in range(1, args.epochs + 1):
    losses, shard = [], hvdsafe.iterate(batches())  # all ranks leave this loop on the same step
    for name, windows in shard:
        hvdsafe.step(epoch=epoch, data=name)  # optional: these notes appear in the report
        hang = hvd.rank() == args.hang_rank and epoch == args.epochs and len(losses) == 20
        losses.append(float(train_step(windows, tf.constant(hang))))
    if hvd.rank() == 0 and losses:
        print(f"epoch {epoch}: loss {np.mean(losses):.3f} over {len(losses)} steps", flush=True)
