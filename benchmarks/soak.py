"""Seeded random jobs on loaded CPUs, half healthy and half with a fault.

python -m benchmarks.soak [JOBS] [FIRST_SEED]
"""

import collections
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hvdsafe.drill.faults import FAULTS, PAUSES
from hvdsafe.drill.launch import Launch, local_launcher

TIMEOUT = 2
OUTCOMES = ("right", "false abort", "missed hang", "wrong culprit", "wrong cause", "wrong status", "survivor")


@contextlib.contextmanager
def loaded_cpus():
    spin = "import time\nend = time.monotonic() + 120\nwhile time.monotonic() < end: pass"
    burners = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(os.cpu_count())]
    try:
        yield
    finally:
        for burner in burners:
            burner.kill()
            burner.wait()


def run(seed, folder):
    draw = random.Random(seed)
    event = draw.choice(sorted(FAULTS if seed % 2 else PAUSES))
    size = 3 if event == "mismatch" else draw.choice([2, 2, 2, 3])
    rank = draw.randrange(size)
    limits = {"timeout": TIMEOUT, "exit_timeout": 6, "busy_timeout": 4 if event == "late" else 60, "dir": folder}
    limits["startup_timeout"] = 6 if event == "init_timeout" else 120
    words = [event, f"--rank={rank}", f"--step={draw.randrange(2, 8)}", f"--pause={draw.uniform(2, 3) * TIMEOUT}"]
    words += [f"--option={name}={value}" for name, value in limits.items()]
    with Launch([*local_launcher(size), sys.executable, "-m", "hvdsafe.drill.job", *words], Path(folder)) as job:
        # The load starts with the event. Before it, it would only slow TensorFlow's import.
        deadline = time.monotonic() + 120
        while "drill:" not in job.log and job.process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        with loaded_cpus():
            outcome = job.finish(60)
    return f"{event} on rank {rank} of {size}", judge(FAULTS.get(event), rank, outcome), outcome


def judge(fault, rank, outcome):
    if fault is None and (outcome.status != 0 or outcome.reports):
        return "false abort"
    if fault is not None:
        if outcome.status in (None, 0) or not outcome.reports:
            return "missed hang"
        if [report["culprits"] for report in outcome.reports] != [[rank]]:
            return "wrong culprit"
        if outcome.reports[0]["cause"] != fault.cause:
            return "wrong cause"
        if outcome.status != (fault.status or 75):
            return "wrong status"
    return "survivor" if outcome.survivors else "right"


def main(jobs=100, first_seed=0):
    counts = collections.Counter()
    for seed in range(first_seed, first_seed + jobs):
        with tempfile.TemporaryDirectory() as folder:
            what, result, outcome = run(seed, folder)
        counts[result] += 1
        print(f"seed {seed}: {what}: {result}", flush=True)
        if result != "right":
            print(f"status {outcome.status}, survivors {outcome.survivors}\n{outcome.log[-4000:]}", flush=True)
    print(", ".join(f"{counts[name]} {name}" for name in OUTCOMES))
    return counts["right"] != jobs


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
