"""The host's time for a step of DDP on NCCL: `python -m benchmarks.nccl_training KIND`, under torchrun.

KIND is "plain", "graphs" for steps that each capture and replay a CUDA graph, or either with "+hvdsafe".
"""

import json
import statistics
import sys
import time

import torch
import torch.distributed as dist

import hvdsafe

WARM_UP, STEPS = 100, 1500


def main(kind):
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    if kind.endswith("+hvdsafe"):
        hvdsafe.init()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64, bias=False).cuda())
    batch, seconds = torch.ones(4, 64, device="cuda"), []
    for _ in range(WARM_UP + STEPS):
        began = time.perf_counter()
        if kind.startswith("graphs"):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # or PyTorch's watchdog would break it
                batch.add_(1)
            graph.replay()
        loss = model(batch).sum()
        loss.backward()
        dist.all_reduce(loss.detach())
        seconds.append(time.perf_counter() - began)
        torch.cuda.synchronize()
        time.sleep(0.005)  # so that the caches are as cold as after a real step
    print("RESULT", json.dumps(statistics.median(seconds[WARM_UP:])), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
