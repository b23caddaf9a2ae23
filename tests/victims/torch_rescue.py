"""torch.distributed programs whose state `rescue` must not take for a good checkpoint. They are for `hvdsafe run`."""

import functools
import math
import pathlib

import pytest
import torch
import torch.distributed as dist
from common import main, rank, tell
from torch import nn

import hvdsafe
from hvdsafe.drill.faults import block_for_ever

WHOLE = hvdsafe.Rescue("", (), "", None, 0, True, False)


def _train(model, optimizer):
    for step in range(9):
        if (rank, step) == (1, 5):
            block_for_ever()
        optimizer.zero_grad()
        model(torch.rand(2, 4)).sum().backward()
        optimizer.step()


def _ddp(*more):
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), *more))
    return model, torch.optim.SGD(model.parameters(), 0.1)


def has_shards():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, _ = _ddp()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    sharded = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
    for state in ({"optimizer": optimizer}, lambda: {"nets": [sharded]}, sharded.state_dict):
        with pytest.raises(hvdsafe.UsageError, match="sharded state"):
            hvdsafe.rescue(hvdsafe.savers.torch(state, "saved.pt"))
    hvdsafe.rescue(lambda rescue: (tell("whole:", rescue.is_whole_step), sharded.weight.full_tensor()))
    _train(model, optimizer)


def steps_in_the_backward_pass(how):
    model, optimizer = _ddp()
    if how == "fused":
        model._register_fused_optim(torch.optim.SGD, 0.1)
    else:
        model.module[0].weight.register_post_accumulate_grad_hook(lambda weights: None)
    hvdsafe.rescue(hvdsafe.savers.torch({"model": model}, "saved.pt"))
    _train(model, optimizer)


def steps_twice():
    """As SAM and a GAN do. The second backward pass comes after half an update."""
    model, optimizer = _ddp()
    hvdsafe.rescue(hvdsafe.savers.torch({"model": model}, "saved.pt"))
    for step in range(9):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        if (rank, step) == (1, 5):
            block_for_ever()
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()


def has_buffers():
    model, optimizer = _ddp(nn.BatchNorm1d(4))
    if rank == 0:
        pathlib.Path("saved.pt").write_text("the regular checkpoint")
    hvdsafe.rescue(hvdsafe.savers.torch({"model": model.module}, "saved.pt"))
    _train(model, optimizer)


def saves_with_a_barrier():
    def save_model():
        dist.barrier()

    model, optimizer = _ddp()
    hvdsafe.rescue(save_model)
    _train(model, optimizer)


class Holder:
    def __init__(self, part):
        self.part = part


def checks_values():
    """It needs no other rank."""
    wrappers = (lambda net: net, lambda net: {"nets": {"a": [net]}}, Holder, lambda net: net.weight.detach().numpy())
    for value in (math.nan, math.inf, -math.inf):
        for wrap in wrappers:
            model = nn.Linear(2, 2)
            model.weight.data[0, 0] = value
            with pytest.raises(ValueError, match="NaN or infinite"):
                hvdsafe.savers.torch(functools.partial(wrap, model), "saved.pt")(WHOLE)
    assert not list(pathlib.Path().glob("*saved*"))
    model = nn.Linear(2, 2)
    model.register_buffer("mask", torch.full((2, 2), -math.inf).triu(1))
    hvdsafe.savers.torch({"nets": {"a": model}, "best": torch.tensor(math.inf)}, "saved.pt")(WHOLE)
    assert set(torch.load("saved.pt")["nets"]["a"]) == {"weight", "bias", "mask"}
    hvdsafe.savers.torch(model.state_dict, "saved.pt")(WHOLE)
    model.scale = nn.Parameter(torch.tensor(math.inf))
    with pytest.raises(ValueError, match="NaN or infinite"):
        hvdsafe.savers.torch(model.state_dict, "saved.pt")(WHOLE)
    tell("all values are checked")


if __name__ == "__main__":
    main()
