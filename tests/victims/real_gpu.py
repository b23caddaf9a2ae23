"""PyTorch programs for a real GPU. `library` is that of tests/gpu/kernels.cu, whose kernels end by themselves."""

import ctypes
import time

from common import init, main, rank, train

import hvdsafe


def get_going(library):
    init()
    with hvdsafe.section("starting CUDA", timeout="90s"):
        import torch

        ones = torch.ones(64, 64, device="cuda")
        assert (ones @ ones).sum().item() == 64**3
        kernels = ctypes.CDLL(library)
        assert kernels.start() == 0
    train()
    return torch, kernels


def runs_an_overlong_kernel(library, seconds):
    torch, kernels = get_going(library)
    if rank == 1:
        kernels.launch(1000 * int(seconds), 0)
    torch.cuda.synchronize()
    train()


def writes_to_an_illegal_address(library):
    torch, kernels = get_going(library)
    if rank == 1:
        kernels.launch_illegal_address()
    torch.cuda.synchronize()
    train()


def captures_graphs(library):
    torch, _ = get_going(library)
    counter = torch.zeros(1, device="cuda")
    counter += 1  # its kernel is loaded outside the capture
    for _ in range(3):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            counter += 1
            time.sleep(2.5)  # the monitor samples, warns and takes stacks meanwhile
            counter += 1
        graph.replay()
        hvdsafe.cuda_synchronize(5)
        train(1)
    assert counter.item() == 7


def trains_with_ddp(library, backend, seconds):
    """For `hvdsafe run` under torchrun. After a few steps, the last rank runs a kernel for that long."""
    import torch

    torch.cuda.set_device(rank % torch.cuda.device_count())
    kernels = ctypes.CDLL(library)
    model = torch.nn.Linear(64, 1).cuda()
    model(torch.ones(64, device="cuda")).backward()
    assert kernels.start() == 0
    torch.distributed.init_process_group(backend)
    with hvdsafe.section("starting NCCL", timeout="90s"):
        model = torch.nn.parallel.DistributedDataParallel(model)
    for step in hvdsafe.iterate(range(8)):
        if step == 5 and rank == torch.distributed.get_world_size() - 1:
            kernels.launch(1000 * int(seconds), 0)
        loss = model(torch.ones(64, device="cuda"))
        loss.item()
        loss.backward()
    hvdsafe.cuda_synchronize(30)
    torch.distributed.destroy_process_group()


main()
