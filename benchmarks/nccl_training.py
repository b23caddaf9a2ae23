"""The host's time for a step of DDP on NCCL: `python -m benchmarks.nccl_training KIND`, under torchrun.

KIND is "plain", or "graphs" for steps that each capture and replay a CUDA graph. The machine's speed varies by more
than hvdsafe adds, so blocks of steps with and without the hooks take turns in one process.
"""

import json
import statistics
import sys
import time

import torch
import torch.distributed as dist

from benchmarks.ddp_training import Switch
from hvdsafe.adapters.torch import torch_starts

WARM_UP, BLOCK, PAIRS = 1200, 10, 100  # the warm-up fills the flight recorder


def main(kind):
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    switch, group = Switch(), dist.group.WORLD
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64, bias=False).cuda())
    batch = torch.ones(4, 64, device="cuda")

    def step():
        began = time.perf_counter()
        if kind == "graphs":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # or PyTorch's watchdog would break it
                batch.add_(1)
            graph.replay()
        loss = model(batch).sum()
        loss.backward()
        dist.all_reduce(loss.detach())
        seconds = time.perf_counter() - began
        torch.cuda.synchronize()
        time.sleep(0.005)  # so that the caches are as cold as after a real step
        return seconds

    def usual_step(is_on):
        switch.set(is_on)
        if is_on:
            torch_starts.note_starts(group, torch_starts.MARKED_BACKENDS)
        else:
            group.unregister_pre_hook(torch_starts._HOOK_ID)
        return statistics.median(step() for _ in range(BLOCK))

    for _ in range(WARM_UP):
        step()
    print("RESULT", json.dumps([(usual_step(False), usual_step(True)) for _ in range(PAIRS)]), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
