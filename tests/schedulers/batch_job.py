"""Submits a recipe of the manual, as it stands there, and finds out how it ended."""

import contextlib
import re
import shutil
import time

import psutil

from hvdsafe.drill.launch import Outcome
from hvdsafe.jobdir import store
from tests.jobs.harness import LONG, ROOT, wait_until

TIMEOUT = 3
TRAIN = ROOT / "tests/schedulers/train.py"


def recipe(heading):
    pages = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("slurm", "sge", "kubernetes"))
    return re.search(rf"(?ms)^#+ {heading}\n.*?^```\w+\n(.*?)^```", pages)[1]


class BatchJob:
    def __init__(self, cluster, jobs, script=None, words=(), program=TRAIN, on="mpi", **options):
        self._cluster, self._jobs, self._daemons = cluster, jobs, cluster.machine.processes()
        shutil.copy(program, jobs.folder / "train.py")
        (jobs.folder / "job.sh").write_text(script or recipe(cluster.heading))
        options = {"timeout": TIMEOUT, "debug": jobs.debug_log, **options}
        environment = {
            **{f"HVDSAFE_{name.upper()}": str(value) for name, value in options.items()},
            "PYTHONPATH": str(ROOT / "tests/victims"),
            "VICTIM_RUNS_ON": on,
            "VICTIM_PAUSE": str(LONG),
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "PRTE_MCA_rmaps_default_mapping_policy": "node:oversubscribe",
            "PRTE_MCA_hwloc_default_binding_policy": "none",
        }
        self.id = cluster.submit(jobs.folder / "job.sh", words, environment)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cluster.cancel(self.id)

    @property
    def log(self):
        paths = [*self._jobs.folder.glob("log"), *self._jobs.folder.glob("train.*.log")]
        return re.sub(r"\.{100,}\n?", "", "".join(path.read_text(errors="replace") for path in paths))

    def _has_ended(self):
        time.sleep(0.2)  # each question starts a client
        return self._cluster.exit_status(self.id) is not None

    def wait_for_log(self, text, count=1):
        wait_until(lambda: self.log.count(text) >= count or self._has_ended(), lambda: f"{text} in {self.log}")
        assert self.log.count(text) >= count, self.log

    def processes(self):
        """All that have appeared on the cluster since the job was submitted, by their command lines."""
        found = {}
        for process in self._cluster.machine.processes() - self._daemons:
            with contextlib.suppress(psutil.Error):
                found[process] = " ".join(process.cmdline())
        return found

    def finish(self, grace=3.0):
        wait_until(self._has_ended, lambda: f"the end of {self.log}\n{self._cluster.machine.logs()}")
        ended_on, deadline = time.time(), time.monotonic() + grace
        while self.processes() and time.monotonic() < deadline:
            time.sleep(0.05)
        survivors = list(self.processes().values())
        reports = [store.read_report(path) for path in sorted(self._jobs.reports.glob(f"*/{store.REPORT}"))]
        return Outcome(self._cluster.exit_status(self.id), self.log, reports, survivors, ended_on)
