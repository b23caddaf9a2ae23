"""What the victim programs share. Each file holds programs as functions: `python FILE FUNCTION [ARGUMENTS]`."""

import importlib
import os
import sys
import time

import hvdsafe
from hvdsafe.drill import faults
from hvdsafe.drill.trainers import TRAINERS, Setting
from hvdsafe.launchers.launcher import rank_and_size

rank = rank_and_size()[0]
LONG = float(os.environ["VICTIM_PAUSE"])
RUNS_ON = os.environ["VICTIM_RUNS_ON"]
_ddp_step = []


def init(**options):
    if RUNS_ON == "mpi":
        hvdsafe.init(backend="mpi", **options)
    elif RUNS_ON == "distributed":
        _ddp_step.append(TRAINERS["torch"](Setting()).start(options))
    else:
        importlib.import_module(f"horovod.{RUNS_ON}")
        hvdsafe.init(**options)


def train(steps=3):
    for _ in range(steps):
        if RUNS_ON == "mpi":
            hvdsafe.barrier("gradients")
            hvdsafe.step()
        elif RUNS_ON == "distributed":
            _ddp_step[-1]()
        else:
            sys.modules[f"horovod.{RUNS_ON}"].allreduce(sys.modules[RUNS_ON].ones(2), name="gradients")


def get_going():
    init()
    train()
    tell("ready")


def train_until(path):
    while hvdsafe.agree(not os.path.exists(path)):
        train(1)
        time.sleep(0.02)


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.02)


def touch(path):
    open(path, "w").close()


def fault(name):
    return getattr(faults, name)


def tell(*words):
    os.write(1, (" ".join(map(str, words)) + "\n").encode())


def main():
    getattr(sys.modules["__main__"], sys.argv[1])(*sys.argv[2:])
