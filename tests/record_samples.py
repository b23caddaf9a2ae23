"""Records what monitors sample of real jobs at the default limits: python -m tests.record_samples [EVENT...]

tests/unit/test_replay.py replays the recordings. Record them again after a change to `model/samples.py`.
"""

import gzip
import json
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.jobs import surroundings
from tests.jobs.harness import Jobs, wait_until
from tests.victims import company, work

FOLDER = Path(__file__).parent / "data/samples"
SECONDS = 50
EVENTS = [
    *(work.HEALTHY.keys() - {"tear_down_slowly"}),
    "prefetch",
    "stuck",
    "gil",
    "input_stall",
    *work.BLOCKED,
    *work.ENDLESS,
]


def record(event, variables):
    def samples():
        log = jobs.debug_log.read_text() if jobs.debug_log.exists() else ""
        found = [
            json.loads(text, parse_float=lambda number: round(float(number), 6))
            for text in re.findall(r"monitor 0: sample (.*)\n", log)
        ]
        # A stall begins with a sample of no length, and the last stall is the event.
        return found[max((index for index, sample in enumerate(found) if sample[0] <= 0.01), default=0) :]

    with tempfile.TemporaryDirectory() as folder:
        jobs, env = Jobs(Path(folder)), {**variables, "VICTIM_PAUSE": "300"}
        everyone = "+".join(company.LIGHT)
        with jobs.start("accompanied.runs", event, 0, f"{everyone},", timeout=None, exit_timeout=None, env=env) as job:
            wait_until(lambda: sum(sample[0] for sample in samples()) >= SECONDS, lambda: job.log)
            text = json.dumps(samples(), separators=(",", ":"))
    (FOLDER / f"{event}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, surroundings.environment(Path(scratch)) as variables:
        pool = ThreadPoolExecutor(8)
        list(pool.map(lambda event: record(event, variables), sys.argv[1:] or sorted(EVENTS)))
