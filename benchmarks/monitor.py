"""What the monitor takes, with the default limits: beside a healthy job, and in a stall. It runs on 2 ranks."""

import contextlib
import json
import os
import subprocess
import threading
import time
from pathlib import Path

import psutil

import hvdsafe
from hvdsafe.record.writer import recorder
from hvdsafe.util.linux import HELPER_NAME

THREADS, CHILDREN = 500, 64


def helpers():
    """This rank's monitor, and then its supervisor or relay of stderr if it has one."""
    names = ("OMPI_COMM_WORLD_RANK", "PMIX_NAMESPACE", "RANK", "TORCHELASTIC_RUN_ID")
    found = [process for process in psutil.process_iter(["name"]) if process.info["name"] == HELPER_NAME]
    own = {}
    for process in found:
        with contextlib.suppress(psutil.Error):  # the helper of an earlier job may be a zombie
            if all(process.environ().get(name) == os.environ.get(name) for name in names) and process.cmdline():
                own[process] = "hvdsafe.monitor" not in process.cmdline()
    return sorted(own, key=own.get)


def process_cpu(process):
    """To the nanosecond, and with the threads that have ended."""
    return time.clock_gettime(~process.pid << 3 | 2)  # as clock_getcpuclockid makes it


def own_threads_cpu():
    files = [Path(f"/proc/self/task/{thread}/schedstat") for thread in recorder.facts.own_threads]
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def shares_during(work, monitor):
    def read():
        return time.monotonic(), process_cpu(monitor), own_threads_cpu()

    before = read()
    work()
    seconds, in_monitor, in_rank = (now - then for now, then in zip(read(), before))
    return {"monitor": in_monitor / seconds, "rank": in_rank / seconds}


def train(batches):
    for batch in range(batches):
        for _ in range(250):
            hvdsafe.step(batch=batch)
        hvdsafe.barrier()
        time.sleep(0.01)


def stall(monitor):
    """Every thread and child wakes once a second, so that all have to be read at each look."""

    def tick():
        while not is_over.wait(1):
            pass

    is_over = threading.Event()
    children = [subprocess.Popen(["sh", "-c", "while sleep 1; do :; done"]) for _ in range(CHILDREN)]
    for _ in range(THREADS):
        threading.Thread(target=tick, daemon=True).start()
    hvdsafe.step()
    time.sleep(4)
    shares = shares_during(lambda: time.sleep(30), monitor)
    is_over.set()
    for child in children:
        child.kill()
    return shares


def main():
    hvdsafe.init(backend="mpi")
    from mpi4py import MPI

    monitor = helpers()[0]
    train(500)
    before = monitor.memory_info().rss
    together = [helper.memory_full_info() for helper in helpers()]
    healthy = MPI.COMM_WORLD.gather(shares_during(lambda: train(4000), monitor)["monitor"])
    if MPI.COMM_WORLD.rank == 0:
        megabytes = [before / 1e6, monitor.memory_info().rss / 1e6]
        found = {"megabytes": megabytes, "healthy": healthy, "helpers": len(together), "stalled": stall(monitor)}
        found["sum"] = sum(memory.rss for memory in together) / 1e6
        found["together"] = (together[0].rss + sum(memory.uss for memory in together[1:])) / 1e6
        print("RESULT", json.dumps(found), flush=True)
    hvdsafe.barrier()


if __name__ == "__main__":
    main()
