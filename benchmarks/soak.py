"""Seeded random jobs with random company: python -m benchmarks.soak [JOBS] [FIRST_SEED]

The seed decides everything. Half of the jobs are healthy, every fifth runs on Horovod, and half run on loaded CPUs.
In an environment that has PyTorch and no Horovod, all jobs run on torch.distributed, under torchrun.
"""

import collections
import contextlib
import random
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from hvdsafe.drill.faults import FAULTS
from hvdsafe.drill.launch import installed_backend, local_launcher, local_torchrun
from tests.jobs import surroundings
from tests.jobs.harness import Jobs, victim
from tests.victims import company, work

WARN_AFTER, TIMEOUT, BUSY_TIMEOUT = 1.5, 2, 6
# From its fault to its end, beyond its limit. Examinations and stacks take seconds where the CPUs are loaded.
LATENESS = 30
AT_ONCE = {False: 4, True: 7}  # jobs mostly sleep
OUTCOMES = ("right", "false kill", "missed hang", "wrong culprit", "wrong cause", "wrong status", "process left")
# A rank that is process 1 cannot stop or kill itself, its monitor does not outlive it, and it sees no server.
NOT_FOR_PROCESS_1 = ("frozen", "killed", "crash", "await_a_working_server")
# All ranks wait in different collectives for longer than warn_after, until other threads call the missing ones.
OTHER_ORDERS = ("other_order_by_a_thread", "other_order_by_a_timer", "other_order_by_a_pool")
IS_FOR_TORCH = installed_backend() == "torch"


class Plan(NamedTuple):
    seed: int
    event: str
    ranks: list  # where it happens
    company: list  # of each rank
    on: str
    is_process_1: bool

    @property
    def is_loaded(self):
        return self.seed % 4 >= 2


def plan(seed, has_containers):
    draw = random.Random(seed)
    events = [*FAULTS, *work.BLOCKED, *work.ENDLESS] if seed % 2 else [*work.HEALTHY, "prefetch"]
    event = draw.choice(events)
    size = 3 if event == "mismatch" else draw.choice([2, 2, 2, 2, 3])
    is_on_all = event in work.ENDLESS and draw.random() < 0.5
    ranks = list(range(size)) if is_on_all else [draw.randrange(size)]
    if seed % 50 in (0, 10, 20):  # healthy, and on Horovod or torch.distributed
        event, ranks = random.Random(seed).choice(OTHER_ORDERS), list(range(size))
    mixes = [draw.sample(company.LIGHT, draw.randint(rank in ranks, 5)) for rank in range(size)]
    for name in company.COSTLY:
        if draw.random() < 0.1:
            mixes[ranks[0]].append(name)
    is_process_1 = draw.random() < 0.1 and has_containers and event not in NOT_FOR_PROCESS_1
    on = "distributed" if IS_FOR_TORCH else "mpi" if seed % 5 else "tensorflow"
    return Plan(seed, event, ranks, ["+".join(mix) for mix in mixes], on, is_process_1)


def run(job, variables):
    limits = {
        "warn_after": WARN_AFTER,
        "timeout": 300 if job.event in OTHER_ORDERS else TIMEOUT,
        "busy_timeout": BUSY_TIMEOUT if job.event in ("late", *work.ENDLESS) else 300,
        "exit_timeout": 2 * TIMEOUT,
        "startup_timeout": 10 if job.event == "init_timeout" else 300,
    }
    pause = {"VICTIM_PAUSE": str(random.Random(job.seed).uniform(2.5, 3.5) * TIMEOUT)}
    launcher = (local_torchrun if IS_FOR_TORCH else local_launcher)(len(job.company))
    launcher += surroundings.AS_PROCESS_1 if job.is_process_1 else []
    arguments = (job.event, ",".join(map(str, job.ranks)), ",".join(job.company))
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs(Path(folder))
        settings = {"launcher": launcher, "on": job.on, "env": {**variables, **pause}, **limits}
        command = ["-m", "hvdsafe", "run"] if IS_FOR_TORCH and job.seed % 3 else []
        with jobs.launch(*command, *victim("accompanied.runs", *arguments), **settings) as launch:
            await_event(launch)
            outcome = launch.finish(120, grace=15)
        result = judge(job, outcome)
        where = f"{job.on}{', loaded' * job.is_loaded}{', process 1' * job.is_process_1}"
        told = f"seed {job.seed}: {job.event} on {job.ranks} beside {job.company} ({where}): {result}"
        if result != "right":
            jobs.debug_log.touch()  # a job that failed before init has none
            seen = [line for line in jobs.debug_log.read_text().splitlines() if "no progress;" in line][-40:]
            told += "\n".join(["", f"status {outcome.status}, left {outcome.survivors}", outcome.log[-12000:], *seen])
    print(told, flush=True)
    return result


def await_event(launch):
    """On loaded CPUs, importing TensorFlow and wandb can take minutes."""
    deadline = time.monotonic() + 600
    while "event:" not in launch.log and launch.process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.5)


def expected(event):
    """The cause and the exit status. None for a healthy job."""
    if event in FAULTS:
        return FAULTS[event].cause, FAULTS[event].status or 75
    if event in work.BLOCKED:
        return work.BLOCKED[event][1], 75
    return ("late", 75) if event in work.ENDLESS else None


def judge(job, outcome):
    right, began = expected(job.event), re.search(r"event: .* at ([\d.]+)", outcome.log)
    if began is None or (right is None and (outcome.status != 0 or outcome.reports)):
        return "false kill"
    if right is not None:
        is_late = outcome.ended_on - float(began[1]) > BUSY_TIMEOUT + LATENESS
        if outcome.status in (None, 0) or not outcome.reports or is_late:
            return "missed hang"
        if [report["culprits"] for report in outcome.reports] != [job.ranks]:
            return "wrong culprit"
        if outcome.reports[0]["cause"] != right[0]:
            return "wrong cause"
        if outcome.status != (1 if IS_FOR_TORCH else right[1]):  # torchrun has no other
            return "wrong status"
    return "process left" if outcome.survivors else "right"


def main(jobs=500, first_seed=0):
    has_containers = surroundings.can_make_containers()
    plans = [plan(seed, has_containers) for seed in range(first_seed, first_seed + jobs)]
    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as folder, surroundings.environment(Path(folder)) as variables:
        for is_loaded in (False, True):
            load = surroundings.loaded_cpus() if is_loaded else contextlib.nullcontext()
            with load, ThreadPoolExecutor(AT_ONCE[is_loaded]) as pool:
                counts.update(pool.map(lambda job: run(job, variables), [p for p in plans if p.is_loaded == is_loaded]))
    backends, loaded = dict(collections.Counter(job.on for job in plans)), sum(job.is_loaded for job in plans)
    print(f"{jobs} jobs, on {backends}, {loaded} under load:", end=" ")
    print(", ".join(f"{counts[name]} {name}" for name in OUTCOMES))
    return counts["right"] != jobs


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
