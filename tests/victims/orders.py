"""Ranks that call the same two collectives in different orders, under Horovod or torch.distributed."""

import concurrent.futures
import contextlib
import datetime
import logging.handlers
import queue
import sys
import threading
import time

import common
from common import LONG, RUNS_ON, rank

import hvdsafe


def _collectives():
    """Two that match only themselves. The first is the one that this rank's main thread calls first."""
    if RUNS_ON == "distributed":
        torch, dist = sys.modules["torch"], sys.modules["torch.distributed"]
        groups = [dist.new_group(), dist.new_group()]
        calls = [lambda group=group: dist.all_reduce(torch.ones(2), group=group) for group in groups]
    else:
        hvd, ones = sys.modules[f"horovod.{RUNS_ON}"], sys.modules[RUNS_ON].ones
        calls = [lambda: hvd.allreduce(ones(2), name="first"), lambda: hvd.allgather(ones(2), name="second")]
    return calls if rank else calls[::-1]


def _after(seconds, call):
    time.sleep(seconds)
    call()


def by_a_thread(seconds):
    first, second = _collectives()
    thread = threading.Thread(target=_after, args=(seconds, second))
    thread.start()
    first()
    thread.join()


def by_a_timer(seconds):
    first, second = _collectives()
    timer = threading.Timer(seconds, second)
    timer.start()
    first()
    timer.join()


def by_a_pool(seconds):
    first, second = _collectives()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(time.sleep, seconds)
        pool.submit(second)
        first()


HEALTHY = {f"other_order_{supply.__name__}": supply for supply in (by_a_thread, by_a_timer, by_a_pool)}


def is_healthy():
    common.get_going()
    for supply in HEALTHY.values():
        supply(LONG)
        common.train()


def times_out_and_goes_on():
    common.get_going()
    torch, dist = sys.modules["torch"], sys.modules["torch.distributed"]
    groups = [dist.new_group(), dist.new_group()]
    first = dist.all_reduce(torch.ones(2), group=groups[rank], async_op=True)
    with contextlib.suppress(RuntimeError):
        first.wait(timeout=datetime.timedelta(seconds=LONG))
    dist.all_reduce(torch.ones(2), group=groups[1 - rank])
    common.train()


def deadlocks():
    """Beside the idle threads of a pool and of a logger."""
    logging.handlers.QueueListener(queue.Queue()).start()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int)
        common.get_going()
        first, second = _collectives()
        first()
        second()


def deadlocks_in_a_section():
    common.get_going()
    first, _ = _collectives()
    with hvdsafe.section("exchange"):
        first()


def meets_a_barrier():
    common.get_going()
    if rank == 1:
        hvdsafe.barrier("saved")
    common.train()


if __name__ == "__main__":
    common.main()
