"""Programs for Horovod with PyTorch."""

import time

import horovod.torch as hvd
import torch
from common import LONG, main, rank, tell, train

import hvdsafe
from hvdsafe.drill.faults import block_for_ever, read_slowly


class Examples(torch.utils.data.Dataset):
    def __init__(self, outcome):
        self.outcome = outcome

    def __len__(self):
        return 8 + 12 * rank

    def __getitem__(self, index):
        if (self.outcome, rank, index) == ("hangs", 0, 5):
            block_for_ever()
        if (self.outcome, rank, index) == ("is slow", 0, 5):
            read_slowly(LONG)
        return torch.ones(2)


def loads_with_workers(outcome):
    hvdsafe.init()
    model = torch.nn.Linear(2, 1)
    hvd.broadcast_parameters(model.state_dict(), 0)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model.named_parameters())
    loader = torch.utils.data.DataLoader(Examples(outcome), 4, num_workers=2)
    loop = hvdsafe.iterate(loader, until="longest", filler=torch.ones(1, 2))
    for _ in range(2):
        for batch in loop:
            optimizer.zero_grad()
            (loop.weight(len(batch)) * model(batch).mean()).backward()
            optimizer.step()
        assert loop.epoch.batches == {0: 2, 1: 5}


def hook_for_collectives_does_not_fit():
    from hvdsafe.adapters.torch import torch as hooks

    hooks._Library = None  # as if Horovod had changed
    hvdsafe.init(startup_timeout=2)
    train()
    time.sleep(LONG)
    tell("survived")
    for _ in range(3):
        train(1)
        hvdsafe.step()
    block_for_ever() if rank == 1 else train()


main()
