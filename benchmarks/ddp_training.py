"""The CPU time that protection takes from DistributedDataParallel: MILLISECONDS on the device, under torchrun.

As in training.py, it adds up hvdsafe's own CPU time. Blocks of steps with and without the hooks take turns, and the
hooks' part is the difference in the training thread's CPU time.
"""

import json
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data.dataloader import _BaseDataLoaderIter

import hvdsafe
from benchmarks.monitor import helpers, own_threads_cpu, process_cpu
from hvdsafe.adapters import hooks

WARM_UP, BLOCK, SECONDS = 100, 5, 40
HOOKED = (dist.ProcessGroup, dist.Work, dist.Reducer, dist, torch.autograd, _BaseDataLoaderIter)


class Switch:
    """Creating it starts hvdsafe."""

    def __init__(self):
        plain = [dict(vars(owner)) for owner in HOOKED]
        hvdsafe.init()
        self._variants = [
            (owner, name, (before[name], hook))
            for owner, before in zip(HOOKED, plain)
            for name, hook in vars(owner).items()
            if hook is not before.get(name) and hooks.is_hooked(hook)
        ]

    def set(self, is_on):
        for owner, name, variants in self._variants:
            setattr(owner, name, variants[is_on])


def main(device_seconds):
    dist.init_process_group("gloo")
    switch = Switch()
    layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    batches = iter(torch.utils.data.DataLoader(torch.ones(200_000, 8), 8))

    def step():
        loss = model(next(batches)).square().mean()
        time.sleep(device_seconds)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss.detach())  # for the log

    def cpu_of_a_step(is_on):
        switch.set(is_on)
        step()  # Python looks the changed methods up anew
        began = time.thread_time()
        for _ in range(BLOCK):
            step()
        return (time.thread_time() - began) / BLOCK

    def read():
        return time.monotonic(), own_threads_cpu(), sum(map(process_cpu, own_helpers))

    for _ in range(WARM_UP):
        step()
    own_helpers, pairs = helpers(), int(SECONDS / device_seconds / (2 * BLOCK + 2))
    before = read()
    added = [cpu_of_a_step(True) - cpu_of_a_step(False) for _ in range(pairs)]
    seconds, threads, monitor = (last - first for first, last in zip(before, read()))
    step_seconds = seconds / pairs / (2 * BLOCK + 2)
    shares = {
        "hooks": statistics.mean(added) / step_seconds,
        "threads": threads / seconds,
        "monitor": monitor / seconds,
    }
    if dist.get_rank() == 0:
        print("RESULT", json.dumps({"step_seconds": step_seconds, "shares": shares}), flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(float(sys.argv[1]) / 1000)
