"""A job on PyTorch's NCCL backend in which one thing happens, on the simulator or on a real GPU.

`python nccl.py trains EVENT RANK STYLE AHEAD [COMPANY]`. The program waits for its GPU once in AHEAD steps.
"""

import ctypes
import datetime
import os
import time

import company
from common import LONG, main, rank, tell, touch, wait_for
from work import native

import hvdsafe
from hvdsafe.drill.faults import block_for_ever, compute
from hvdsafe.record.writer import recorder

if os.environ.get("VICTIM_SHARES_ONE_GPU"):  # NCCL refuses that only to ranks of one host
    os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo")

import torch
import torch.distributed as dist

DEVICE = 0 if os.environ.get("VICTIM_SHARES_ONE_GPU") else rank
GROUP_TIMEOUT = datetime.timedelta(seconds=float(os.environ.get("VICTIM_GROUP_TIMEOUT", 600)))
HUNG_CYCLES = int(float(os.environ["VICTIM_HUNG_CYCLES"]))
EVENT_STEP = 12  # in its first ten steps, DDP waits for the GPU to time itself
STEPS = int(os.environ.get("VICTIM_STEPS", 400))
ENDS = os.environ.get("VICTIM_ENDS", "after a barrier")


def ones(*size, **settings):
    return torch.ones(*size, device="cuda", **settings)


def simulator():
    return ctypes.CDLL("libcuda.so.1")


def small_model():
    return torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(2))).cuda()


# Each style returns its step.


def ddp():
    model = torch.nn.parallel.DistributedDataParallel(small_model())
    return lambda batch: model(batch).sum().backward()


def fsdp():
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = small_model(), DeviceMesh.from_group(dist.group.WORLD, "cuda")
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return lambda batch: model(batch).sum().backward()


def subgroups():
    pairs = [[low, low + 1] for low in range(dist.get_world_size() - 1)]
    groups = [(pair, dist.new_group(pair)) for pair in pairs]

    def step(batch):
        for pair, group in groups:
            if rank in pair:
                dist.all_reduce(batch, group=group)

    return step


def pipeline():
    def step(batch):
        if rank > 0:
            dist.recv(batch, rank - 1)
        if rank < dist.get_world_size() - 1:
            dist.send(batch, rank + 1)

    return step


def ring():
    size = dist.get_world_size()

    def step(batch):
        sends = dist.P2POp(dist.isend, batch, (rank + 1) % size)
        receives = dist.P2POp(dist.irecv, torch.empty_like(batch), (rank - 1) % size)
        for work in dist.batch_isend_irecv([sends, receives]):
            work.wait()

    dist.all_reduce(ones(1))  # all ranks must be there when a batch makes the communicator
    return step


def graph():
    """Its collective is replayed, so PyTorch records nothing of it."""
    captured, total = torch.cuda.CUDAGraph(), ones(64)
    dist.all_reduce(total)
    torch.cuda.synchronize()
    with torch.cuda.graph(captured, capture_error_mode="thread_local"):
        dist.all_reduce(total)
    return lambda _: captured.replay()


# What must end the job.


def hung_kernel():
    torch.cuda._sleep(HUNG_CYCLES)


def extra_collective():
    dist.broadcast(ones(3), rank)


def illegal_address():
    storage = torch._C._construct_storage_from_data_pointer(16, torch.device("cuda", DEVICE), 4)
    torch.empty(0, device="cuda").set_(storage).fill_(1)


FAULTS = {
    "hung_kernel": hung_kernel,
    "stuck": block_for_ever,
    "extra_collective": extra_collective,
    "illegal_address": illegal_address,
    "silent_network": lambda: simulator().simulate_silent_network(),
    "network_error": lambda: simulator().simulate_network_error(),
    "lost_gpu": lambda: simulator().simulate_lost_gpu(DEVICE),
    "hung_creation": lambda: simulator().simulate_blocking(b"cuMemAlloc"),
}


# What must not.


def product_and_its_seconds():
    """Returns a function that queues a matrix product of some hundredths of a second."""
    for size in (2**power for power in range(10, 16)):
        factor, result = torch.empty(size, size, device="cuda"), torch.empty(size, size, device="cuda")
        began = time.monotonic()
        torch.mm(factor, factor, out=result)
        torch.cuda.synchronize()
        if time.monotonic() - began > 0.03 and size >= 4096:
            break
    return lambda: torch.mm(factor, factor, out=result), time.monotonic() - began


def for_a_long_time(act):
    ends_at = time.monotonic() + LONG
    while time.monotonic() < ends_at:
        act()


def evaluation():
    multiply, _ = product_and_its_seconds()
    for_a_long_time(lambda: (multiply(), torch.cuda.synchronize()))


def sleeps_between_launches():
    multiply, seconds = product_and_its_seconds()
    for_a_long_time(lambda: (multiply(), time.sleep(max(3 * seconds, 0.3))))


def backlog():
    multiply, seconds = product_and_its_seconds()
    for _ in range(int(LONG / seconds)):
        multiply()


def captures(host_work=lambda: compute(0.3)):
    """In the strictest mode, which any careless call of another thread would break."""
    counter = ones(1)
    counter += 1  # its kernel is loaded outside the capture

    def capture():
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured):
            counter.add_(1)
            host_work()
        captured.replay()

    torch.cuda.synchronize()
    time.sleep(1.2)  # so that PyTorch's own watchdog has no event left to query
    for_a_long_time(capture)


HEALTHY = {
    "nothing": lambda: None,
    "long_sleep": lambda: time.sleep(2 * LONG),
    "host_work": lambda: compute(LONG),
    "native_work_in_a_capture": lambda: captures(lambda: native(LONG)),
    **{act.__name__: act for act in (evaluation, sleeps_between_launches, backlog, captures)},
}


def trains(event, on, style, ahead, companions=""):
    def happens(name):
        is_due = (event, rank) == (name, int(on))
        if is_due:
            tell(f"event: {event} on rank {rank} at {time.time():.3f}")
        return is_due

    class Batches(torch.utils.data.Dataset):
        def __len__(self):
            return EVENT_STEP + (4 if event in (*HEALTHY, "hung_destruction") else STEPS)

        def __getitem__(self, number):
            if number == EVENT_STEP and happens("loader"):
                block_for_ever()
            return torch.ones(4, 64).pin_memory()

    at_each_step = company.start(list(filter(None, companions.split(",")[rank].split("+")))) if companions else None
    torch.cuda.set_device(DEVICE)
    touch(f"imported-{rank}")
    for other in range(int(os.environ["WORLD_SIZE"])):
        wait_for(f"imported-{other}")
    timeout = GROUP_TIMEOUT if event == "late_start" else None
    dist.init_process_group("nccl", timeout=timeout)
    if os.environ.get("VICTIM_CALLS_INIT"):
        hvdsafe.init()
    if happens("late_start"):
        block_for_ever()
    step = globals()[style]()
    second = dist.new_group() if event == "other_order" else None
    for number, batch in enumerate(torch.utils.data.DataLoader(Batches(), batch_size=None)):
        batch, is_due = batch.cuda(non_blocking=True), number == EVENT_STEP
        if number == EVENT_STEP - 2:  # only now, since the ranks start seconds apart
            torch.cuda.synchronize()  # the new timeout also holds for what is still queued
            for group in dist.distributed_c10d._world.pg_map:
                dist.distributed_c10d._set_pg_timeout(GROUP_TIMEOUT, group)
        if is_due and event == "long_sleep":
            dist.distributed_c10d._add_ephemeral_timeout_for_all_pgs(datetime.timedelta(hours=1))
        if is_due and event in {**FAULTS, **HEALTHY} and happens(event):
            {**FAULTS, **HEALTHY}[event]()
        if is_due and event == "hung_creation":
            dist.all_reduce(batch, group=dist.new_group(timeout=GROUP_TIMEOUT))
        step(batch)
        if event in ("other_size", "other_dtype", "other_order"):
            loss = ones(5 if is_due and happens("other_size") else 2)
            loss = ones(2, dtype=torch.float64) if is_due and happens("other_dtype") else loss
            for group in (second, None) if is_due and happens("other_order") else (None, second):
                dist.all_reduce(loss, group=group)  # the loss
        if at_each_step:
            at_each_step()
        if number % int(ahead) == int(ahead) - 1:
            batch[0, 0].item()
    del step  # a graph with collectives must go before its group
    if ENDS == "after a barrier":
        dist.barrier()
    while ENDS == "once the stall is recorded" and not recorder.facts.queue.calls:
        time.sleep(0.01)
    if happens("hung_destruction"):
        simulator().simulate_blocking(b"cuMemFree")
    dist.destroy_process_group()


main()
