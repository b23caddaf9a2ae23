"""How long `hvdsafe history` takes for 1,000 reports: python -m benchmarks.history

A third each are those of the first two releases and of a real job with 8 ranks, which runs first.
"""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

from tests.jobs.harness import ROOT, Jobs

REPORTS, RUNS = 1000, 5


def main():
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs(Path(folder))
        jobs.run("unattended.hangs", ranks=8, timeout=5)
        samples = [*jobs.reports.glob("*/report.json"), *ROOT.glob("tests/data/report-1*.json")]
        for number in range(REPORTS - 1):
            (jobs.reports / f"job-{number}").mkdir()
            shutil.copy(samples[number % len(samples)], jobs.reports / f"job-{number}/report.json")
        seconds = []
        for _ in range(RUNS):
            began = time.monotonic()
            printed = jobs.command("history").stdout
            seconds.append(time.monotonic() - began)
        print(printed, f"sizes in KB: {[path.stat().st_size // 1000 for path in samples]}", sep="")
        print(f"median of {RUNS} runs: {statistics.median(seconds):.2f}s")


if __name__ == "__main__":
    main()
