"""Programs that get the stop signal before their first vote. Only a module that they import knows of votes."""

import os
import signal
import sys
import time

import hvdsafe
from hvdsafe.drill.faults import block_for_ever
from hvdsafe.launchers.launcher import rank_and_size


def train(seconds):
    for _ in range(int(seconds / 0.02)):
        hvdsafe.barrier("gradients")
        hvdsafe.step()
        time.sleep(0.02)


hvdsafe.init(backend="mpi")
when = sys.argv[1]
if when == "after_a_hang":
    os.kill(os.getpid(), signal.SIGUSR1)
    hvdsafe.barrier()
    if rank_and_size()[0] == 1:
        block_for_ever()
    hvdsafe.barrier()
if when == "while_starting":
    os.kill(os.getpid(), signal.SIGUSR1)
    time.sleep(1)

import common  # noqa: E402

if when != "while_starting":
    os.kill(os.getpid(), signal.SIGUSR1)
    train(1)
if when != "never":
    common.train_until("never made")
    common.tell("saving")
