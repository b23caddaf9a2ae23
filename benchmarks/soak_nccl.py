"""Seeded random jobs on PyTorch's NCCL backend and the simulator: python -m benchmarks.soak_nccl [JOBS] [FIRST_SEED]

The seed decides everything. Half of the jobs are healthy. In a third of the others, PyTorch's timeout is the shorter.
"""

import collections
import random
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.soak import await_event
from tests.jobs.harness import Jobs
from tests.nccl import jobs as nccl
from tests.simulator import build
from tests.standins import build as standins
from tests.victims import company

AT_ONCE = 4
STYLES = ("ddp", "ddp", "fsdp", "subgroups", "pipeline", "ring")
OUTCOMES = (
    "right", "unknown", "false kill", "missed hang", "healthy GPU blamed", "wrong culprit", "wrong cause",
    "process left",
)  # fmt: skip
MOST_UNKNOWN = 0.02


class Plan(NamedTuple):
    event: str
    on: int
    style: str
    ahead: int  # the steps after which the program waits for its GPU
    first: str
    company: str


def plan(seed):
    draw = random.Random(seed)
    event = draw.choice([*nccl.CAUSES, "hung_kernel", "hung_kernel", "loader"] if seed % 2 else nccl.HEALTHY)
    # An extra collective beside transfers between two ranks has no majority against it.
    styles = STYLES[:3] if event == "extra_collective" else STYLES
    style = draw.choice([*styles, "graph"] if event in ("loader", "stuck", *nccl.HEALTHY) else styles)
    # PyTorch's timeout does not apply to a collective that a graph replays.
    first = "pytorch" if seed % 2 and draw.random() < 1 / 3 and style != "graph" else "hvdsafe"
    mixes = [draw.sample(company.LIGHT, draw.randint(0, 3)) for _ in range(3)]
    on = 0 if event == "late_start" else draw.randrange(3)
    mixes[on] += [name for name in company.COSTLY if draw.random() < 0.1]
    if event == "late_start":
        mixes[on] = [name.replace("wandb", "wandb_at_its_own_pace") for name in mixes[on]]
    return Plan(event, on, style, round(1000 ** draw.random()), first, ",".join(map("+".join, mixes)))


def run(seed, library):
    job = plan(seed)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as gpus:
        env = {"VICTIM_LIBRARY": library}
        with nccl.start(Jobs(Path(folder)), build.environment(Path(gpus)), env=env, **job._asdict()) as launch:
            await_event(launch)
            outcome = launch.finish(120, grace=15)
        result = judge(job, outcome)
        told = f"seed {seed}: {job}: {result}"
        if result != "right":
            seen = re.findall(r".*no progress; (?!blocked).*", Jobs(Path(folder)).debug_log.read_text())
            told += "\n".join(["", outcome.log[max(outcome.log.find("hvdsafe: ending"), 0) :][:6000], *seen[-40:]])
    print(told, flush=True)
    return result


def judge(job, outcome):
    if "event:" not in outcome.log or (job.event in nccl.HEALTHY and (outcome.status != 0 or outcome.reports)):
        return "false kill"
    if job.event not in nccl.HEALTHY:
        if outcome.status in (None, 0) or len(outcome.reports) != 1:
            return "missed hang"
        cause, culprits = outcome.reports[0]["cause"], outcome.reports[0]["culprits"]
        is_right = (cause == nccl.CAUSES[job.event], culprits == nccl.culprits_of(job.event, job.on))
        if cause == "unknown":
            return cause
        if not all(is_right):
            return (
                "healthy GPU blamed" if cause.startswith("gpu_") else "wrong cause" if is_right[1] else "wrong culprit"
            )
    return "process left" if outcome.survivors else "right"


def main(jobs=200, first_seed=0):
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(AT_ONCE) as pool:
        library = str(standins.preloaded("libwork", Path(folder)))  # for the company
        counts = collections.Counter(pool.map(lambda seed: run(seed, library), range(first_seed, first_seed + jobs)))
    print(f"{jobs} jobs:", ", ".join(f"{counts[name]} {name}" for name in OUTCOMES))
    return counts["right"] + counts["unknown"] != jobs or counts["unknown"] > MOST_UNKNOWN * jobs


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
