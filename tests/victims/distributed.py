"""Programs for torch.distributed. Those that do not call hvdsafe are for `hvdsafe run`."""

import datetime
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import LONG, fault, main, rank, tell, touch, wait_for
from torch.nn.parallel import DistributedDataParallel

import hvdsafe
from hvdsafe.drill.faults import block_for_ever, compute, read_slowly


class Trainer:
    """With a bucket for each layer, so that a step has several collectives."""

    def __init__(self, seconds=1800, bucket_mb=0.01, **settings):
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=float(seconds)), **settings)
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3)))
        self.model = DistributedDataParallel(self.layers, bucket_cap_mb=bucket_mb)
        self.steps = 0

    def train(self, steps=3):
        for _ in range(steps):
            self.model.zero_grad()
            self.model(torch.full((2, 64), rank + 1.0)).mean().backward()
            with torch.no_grad():  # an optimizer would import torch.compile, which takes seconds
                for weights in self.layers.parameters():
                    weights -= 0.01 * weights.grad
            self.steps += 1

    @property
    def weight(self):
        return self.layers[0].weight.sum().item()


def fails(name, culprit="1", seconds=1800):
    trainer = Trainer(seconds)
    trainer.train()
    tell("ready")
    if rank == int(culprit):
        fault(name)()
    trainer.train()


def hangs_after_the_other_has_left():
    Trainer().train()
    tell("ready")
    if rank == 1:
        block_for_ever()
    wait_for("leave")


def finishes_during_its_callback():
    Trainer().train()
    first_pid = torch.tensor(os.getpid())
    dist.broadcast(first_pid, 0)
    if rank == 0:
        wait_for("has a callback")
        hvdsafe.abort("enough")
    # While a helper holds the rank's sockets open, its monitor is still waiting for the callbacks when it leaves.
    sockets = [int(path.name) for path in Path("/proc/self/fd").iterdir() if path.is_socket()]
    subprocess.Popen(["tail", f"--pid={first_pid.item()}", "-s0.1", "-f", os.devnull], pass_fds=sockets)
    is_called = threading.Event()
    hvdsafe.on_abort(is_called.set)
    hvdsafe.on_abort(block_for_ever)
    touch("has a callback")
    is_called.wait(LONG)


def hangs_and_is_slow_to_end():
    trainer = Trainer()
    trainer.train()
    if rank == 1:
        trainer.memory = b"x" * (1 << 30)  # the kernel takes a while to free it
        block_for_ever()
    trainer.train()


def hangs_before_init():
    hvdsafe.on_abort(lambda abort: tell(f"rank {rank} called back: {abort.summary} {abort.report}"))
    if rank == 1:
        block_for_ever()
    Trainer().train()


def _bystanders_imported():
    return [name for name in sys.modules if name.partition(".")[0] in ("horovod", "mpi4py")]


def inits_after_the_process_group():
    trainer = Trainer()
    hvdsafe.init()
    trainer.train(4)
    tell("imported:", _bystanders_imported())
    block_for_ever() if rank == 1 else trainer.train()


def inits_too_early():
    hvdsafe.init()


def reads_the_launchers_variables():
    trainer = Trainer(init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    trainer.train()
    tell("imported:", _bystanders_imported())
    block_for_ever() if rank == 1 else trainer.train()


def hangs_in_the_backward_pass():
    trainer = Trainer()
    trainer.train()
    if rank == 1:
        trainer.layers[0].weight.register_hook(lambda _: block_for_ever())
    trainer.train()


def others_wait_through_futures():
    Trainer().train()
    if rank == 0:  # only two ranks make these, and PyTorch may count them
        for _ in range(5):
            dist.send(torch.ones(1), 1)
    elif rank == 1:
        for _ in range(5):
            dist.recv(torch.ones(1), 0)
        block_for_ever()
    dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()


def hangs_with_a_collective_under_way():
    Trainer().train()
    first = dist.all_reduce(torch.ones(1), async_op=True)
    if rank == 1:
        block_for_ever()
    first.wait()
    dist.all_reduce(torch.ones(1), async_op=True).wait()


def waits_along_subgroups():
    """Rank 0 waits for rank 1, which waits for rank 2."""
    Trainer().train()
    low, high = dist.new_group([0, 1]), dist.new_group([1, 2])
    if rank == 2:
        block_for_ever()
    if rank == 1:
        dist.all_reduce(torch.ones(1), group=high, async_op=True).get_future().wait()
    dist.all_reduce(torch.ones(1), group=low)


def has_fewer_batches():
    Trainer().train(3 if rank == 2 else 4)
    dist.barrier()


def skips_a_batch():
    trainer = Trainer(bucket_mb=25)
    trainer.train(4 if rank == 1 else 5)
    dist.barrier()


def finds_a_stale_build_lock():
    from torch.utils.file_baton import FileBaton

    trainer = Trainer()
    trainer.train()
    touch("lock")
    FileBaton("lock").wait()


def has_a_stopped_loader():
    trainer = Trainer()
    for index, worker in enumerate(torch.utils.data.DataLoader(range(100), num_workers=1, collate_fn=_own_pid)):
        if (rank, index) == (1, 5):
            os.kill(worker, signal.SIGSTOP)
        trainer.train(1)


def _own_pid(_):
    return os.getpid()


def works_in_many_ways():
    trainer = Trainer()
    trainer.train()
    if rank == 0:
        compute(LONG)
    trainer.train()
    with trainer.model.no_sync():
        trainer.model(torch.ones(64)).mean().backward()
    trainer.train(1)
    # Only the counts show these, as with those of compiled code.
    going_on, until = torch.ones(1), time.monotonic() + LONG
    while going_on.item():
        time.sleep(0.1)
        going_on = _natively_reduce(time.monotonic() < until)
    dist.destroy_process_group()
    if rank == 0:
        compute(LONG)


def _natively_reduce(value):
    tensor = torch.tensor([float(value)])
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MIN
    dist.group.WORLD._get_backend(torch.device("cpu")).allreduce([tensor], options).get_future().wait()
    return tensor


def _backward_in_a_script(loss: torch.Tensor):
    torch.autograd.backward([loss])


def trains_compiled():
    from torch._dynamo.utils import counters

    trainer = Trainer(bucket_mb=25)
    optimizer = torch.optim.SGD(trainer.layers.parameters(), 0.1)

    @torch.compile(backend="aot_eager")
    def step(batch):
        loss = trainer.model(batch).mean()
        loss.backward()
        optimizer.step()
        total = loss.detach() * 2
        dist.all_reduce(total, async_op=True).wait()
        return total

    losses = [step(torch.full((2, 64), rank + 1.0)).item() for _ in range(4)]

    class SignDescent(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weights in self.param_groups[0]["params"]:
                weights.sub_(0.01 * weights.grad.sign())

    torch.compile(SignDescent(trainer.layers.parameters(), {}).step, backend="aot_eager")()
    if hasattr(torch.jit, "script"):
        torch.jit.script(_backward_in_a_script)
    if rank == 0:
        tell("result:", losses, trainer.weight, "graphs:", counters["stats"]["unique_graphs"])


def votes():
    trainer = Trainer()
    hvdsafe.init()
    pair = dist.new_group([0, 2])

    def groups():
        return [group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map]

    loop = hvdsafe.iterate(range(2 + rank), until="longest")
    for _ in loop:
        trainer.train(1)
    assert loop.epoch.batches == {0: 2, 1: 3, 2: 4}
    before = groups()
    with torch.inference_mode():
        assert hvdsafe.agree(rank != 1).out_of_data == (1,)
    if rank != 1:
        assert hvdsafe.agree(True, stop=rank == 2, process_set=pair).stops == (2,)
    background = threading.Thread(target=hvdsafe.barrier, args=["background"])
    background.start()
    hvdsafe.barrier("main", timeout=60)
    background.join()
    for _ in hvdsafe.iterate(range(9)):
        if rank == 1:
            break
    assert groups() == before
    assert sum(map(len, torch.utils.data.DataLoader(range(4), 2, num_workers=1))) == 4
    tell("voted")


def starts_twice(fate):
    """Between its two process groups, rank 1 works or hangs."""
    hvdsafe.protect()
    for attempt in range(2):
        Trainer(init_method=f"file://{os.getcwd()}/store-{attempt}", rank=rank, world_size=2).train()
        hvdsafe.init(startup_timeout=3)
        hvdsafe.barrier()
        if attempt == 1 and rank == 1:
            tell("survived")
            block_for_ever()
        dist.barrier()
        dist.destroy_process_group()
        if rank == 1:
            block_for_ever() if fate == "hangs" else compute(2 * LONG)


def votes_and_starts_again(port):
    """Rank 0 hosts the store, and the second one has the port of the first."""
    hvdsafe.protect()
    for attempt in range(2):
        dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        store = dist.distributed_c10d._get_default_store()
        tell("fresh store:", store.add(f"visits of {rank}", 1) == 1)
        del store
        hvdsafe.barrier()
        dist.barrier()
        dist.destroy_process_group()
        touch(f"left-{attempt}") if rank == 0 else wait_for(f"left-{attempt}")


def _saves_now_and_then(orders):
    hvdsafe.protect()  # as when the main module is imported again
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.barrier()
    dist.barrier()
    orders.send(orders.recv())


def has_unusual_groups():
    """A helper with a group of its own, a subclass of ProcessGroup, and a group that is aborted."""
    hvdsafe.protect()
    trainer = Trainer()
    ours, theirs = torch.multiprocessing.Pipe()
    helper = torch.multiprocessing.get_context("spawn").Process(target=_saves_now_and_then, args=[theirs])
    helper.start()

    class Counting(dist.ProcessGroup):
        def allreduce(self, *arguments):
            return super().allreduce(*arguments)

    for call in (Counting(0, 1).allreduce, Counting(0, 1).broadcast):
        try:
            call([torch.ones(1)])
        except RuntimeError as error:  # it has no backend
            assert not isinstance(error, RecursionError)
    for _ in range(100):
        time.sleep(LONG / 50)
        trainer.train(1)
    ours.send("save")
    assert ours.recv() == "save"
    helper.join(60)
    if hasattr(dist.distributed_c10d, "_abort_process_group"):
        del trainer
        dist.distributed_c10d._abort_process_group()
        Trainer(init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2).train()
        hvdsafe.barrier()


def needs_no_process_group():
    compute(LONG)


class Examples(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        if (rank, index) == (0, 2):
            read_slowly(LONG)
        if (rank, index) == (1, 6):
            block_for_ever()
        return index


def loads_slowly_then_hangs():
    trainer = Trainer()
    for _ in torch.utils.data.DataLoader(Examples(), 2, num_workers=1):
        trainer.train(1)
        if trainer.steps == 2:
            tell("survived")


def outlasts_pytorchs_timeout(handling):
    trainer = Trainer(seconds=8)
    trainer.train()
    try:
        compute(60) if rank == 1 else trainer.train()
    except RuntimeError as error:
        if handling == "exits":
            sys.exit(3)
        raise ValueError("training has failed") from error
    finally:
        dist.destroy_process_group()


def never_reaches_init():
    if rank == 1:
        block_for_ever()
    Trainer(seconds=10)


def catches_a_timeout_and_goes_on():
    trainer = Trainer()
    work = None if rank == 1 else dist.barrier(async_op=True)
    while work is not None and not work.is_completed():
        try:
            work.wait(datetime.timedelta(seconds=0.3))
        except RuntimeError:
            tell("caught")
    if rank == 1:
        compute(LONG)
        dist.barrier()
    trainer.train()


def fails_on_early_attempts(attempts):
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    trainer = Trainer()
    trainer.train()
    if attempt < int(attempts) and rank == (attempt + 1) % 2:
        block_for_ever()
    trainer.train()


def is_rescued(name):
    trainer = Trainer()
    hvdsafe.rescue(hvdsafe.savers.torch(lambda: {"steps": trainer.steps, "weight": trainer.weight}, "saved.pt"))
    for step in range(8):
        if step == 5 and rank == 0:
            tell("weight:", trainer.weight)
            fault(name)()
        trainer.train(1)  # without step(), a step counts as whole only if all come from one place


def meets_through_a_file():
    from hvdsafe.rank.session import session

    Trainer(init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2).train()
    stored = Path("store").read_bytes()
    assert b"hvdsafe" in stored and b"HOOKSECRET" not in stored
    assert session._protection._listen.private_key.encode() not in stored
    dist.barrier()


def ends_while_gloo_runs_python():
    """Gloo's threads also need Python to free a finished collective, but that moment is too short for a test."""

    def keep_busy(_):
        has_begun.set()
        until = time.thread_time() + 0.05
        while time.thread_time() < until:
            pass

    dist.init_process_group("gloo")
    has_begun = threading.Event()
    if rank == 1:
        wait_for("has a callback")
        dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
        return
    dist.all_reduce(torch.ones(1), async_op=True).get_future().then(keep_busy)
    touch("has a callback")
    has_begun.wait(LONG)


def calls_differently(difference):
    Trainer().train()
    if rank != 1:
        work = dist.all_reduce(torch.ones(200), async_op=True)
        touch(f"called-{rank}")
        work.wait()
        return
    for other in (0, 2):  # Gloo may abort a rank at once, and a rank that has not called yet takes no side
        wait_for(f"called-{other}")
    if difference == "kind":
        dist.broadcast(torch.ones(200), 0)
    else:
        dist.all_reduce(torch.ones(500) if difference == "size" else torch.ones(200, dtype=torch.float64))


def hangs_on_the_gpu():
    import ctypes

    cuda = ctypes.CDLL("libcuda.so.1")
    cuda.cuInit(0)
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
    trainer = Trainer()
    trainer.train()
    hvdsafe.cuda_synchronize(30)
    if rank == 1:
        cuda.simulate_kernel(0, True, 600_000)
    hvdsafe.cuda_synchronize(2)
    trainer.train()


def stops_torchrun():
    """As RETURNN does before its time limit."""
    trainer = Trainer()
    trainer.train()
    signal.signal(signal.SIGINT, lambda *_: (tell("interrupted"), sys.exit(0)))
    dist.barrier()
    if rank == 0:
        os.kill(os.getppid(), signal.SIGINT) if os.getpgid(os.getppid()) == os.getppid() else tell("wrong parent")
    while True:
        time.sleep(0.05)  # not an Event, whose lock breaks if the handler raises at the wrong moment


def builds_before_init():
    """As DeepSpeed does, on whichever rank gets its lock."""
    if rank == 1:
        subprocess.run([sys.executable, "-c", f"from hvdsafe.drill.faults import compute; compute({3 * LONG})"])
    Trainer().train()


def _worker(index, calls_init, failure):
    if index == 1 and not failure:
        compute(LONG)
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=index, world_size=2)
    if calls_init:
        hvdsafe.init()
    dist.barrier()
    if index == 1:
        fault(failure)() if failure else compute(1)
    dist.barrier()


def spawns_its_workers(method, failure="", calls_init=""):
    torch.multiprocessing.start_processes(_worker, [calls_init, failure], nprocs=2, start_method=method)


def starts_the_other_rank_itself(way, role="first"):
    """As Lightning does without a launcher."""
    if way == "in_a_copy" and role == "first":
        subprocess.run([sys.executable, *sys.argv[:2], "healthy"], check=True)
        return
    if way == "unseen_after_a_helper" and role == "first":
        subprocess.run([sys.executable, sys.argv[0], "tell", "helped"], check=True)
    command = [*(["env"] if way.startswith("unseen") else []), sys.executable, *sys.argv[:3], "second"]
    other = subprocess.Popen(command) if role == "first" else None
    trainer = Trainer(init_method=f"file://{os.getcwd()}/store", rank=int(other is None), world_size=2)
    trainer.train()
    if way == "hangs" and other is not None:
        block_for_ever()
    if way == "hangs":  # a rank that waits for its GPU uses a whole core, too
        threading.Thread(target=compute, args=[1000], daemon=True).start()
    dist.barrier()
    trainer.train()
    if other is not None:
        assert other.wait(60) == 0


def uses_horovod_too():
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    import horovod.torch as hvd

    hvd.init()
    dist.barrier()
    hvd.allreduce(torch.ones(1), name="first")
    block_for_ever() if rank == 1 else hvd.allreduce(torch.ones(1), name="second")


if __name__ == "__main__":
    main()
