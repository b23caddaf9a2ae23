"""Runs the programs of tests/victims under a real launcher, and checks how they end."""

import contextlib
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from hvdsafe.drill.launch import Launch, local_launcher, local_torchrun

ROOT = Path(__file__).parents[2]
LIMIT = 120
TIMEOUT = 1.5
LONG = 3 * TIMEOUT  # a healthy pause


def victim(name, *arguments):
    """What follows `python` to run the function `name`, given as "file.function"."""
    file, function = name.split(".")
    return [str(ROOT / f"tests/victims/{file}.py"), function, *map(str, arguments)]


# Runs a test on plain MPI, and in the slow tier on Horovod too.
with_horovod = pytest.mark.parametrize("on", ["mpi", pytest.param("tensorflow", marks=pytest.mark.slow)])


def without_ptrace(no_ptrace, ranks):
    return [no_ptrace, *local_launcher(ranks)]


def in_own_mounts():
    launcher = ["unshare", "--mount"]
    if subprocess.run([*launcher, "true"], capture_output=True, timeout=30).returncode:
        pytest.skip("needs the right to mount")
    return launcher


def killed_by(number):
    return 128 + number, number  # Open MPI adds 128, and MPICH does not


class Jobs:
    def __init__(self, folder):
        self.folder = folder
        self.reports = folder / "hvdsafe-reports"
        self.debug_log = folder / "debug.log"

    def launch(self, *program, ranks=2, launcher=None, env=None, on="mpi", **options):
        """`program` is what follows `python`. `on` is "mpi", "distributed" or Horovod's framework."""
        options = {"timeout": TIMEOUT, "exit_timeout": 15, "debug": self.debug_log, **options}
        environment = {f"HVDSAFE_{name.upper()}": str(value) for name, value in options.items() if value is not None}
        environment.update({"VICTIM_RUNS_ON": on, "VICTIM_PAUSE": str(LONG), **(env or {})})
        if launcher is None:
            launcher = local_torchrun(ranks) if on == "distributed" else local_launcher(ranks)
        return Launch([*launcher, sys.executable, *map(str, program)], self.reports, environment, self.folder)

    def start(self, name, *arguments, **settings):
        return self.launch(*victim(name, *arguments), **settings)

    def run(self, name, *arguments, **settings):
        return self.run_program(*victim(name, *arguments), **settings)

    def run_program(self, *program, **settings):
        with self.launch(*program, **settings) as job:
            return job.finish(LIMIT)

    def drill(self, fault, *words, **settings):
        return self.run_program("-m", "hvdsafe.drill.job", fault, "--backend=mpi", *words, **settings)

    def command(self, *words):
        command = [sys.executable, "-m", "hvdsafe", *map(str, words)]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=LIMIT)

    def touch(self, name):
        (self.folder / name).touch()

    def wait_for_file(self, name):
        wait_until((self.folder / name).exists, lambda: name)


def wait_until(condition, what):
    deadline = time.monotonic() + LIMIT
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what()}"
        time.sleep(0.02)


def wait_for_log(job, text, count=1):
    wait_until(lambda: job.log.count(text) >= count or job.process.poll() is not None, lambda: f"{text} in {job.log}")
    assert job.log.count(text) >= count, job.log


def _described(job):
    for process in job.processes():
        with contextlib.suppress(psutil.Error):
            yield process, process.cmdline() or [""], process.environ()


def monitors(job):
    return [process for process, words, _ in _described(job) if "hvdsafe.monitor" in words]


def relays(job):
    return [process for process, words, _ in _described(job) if "hvdsafe.supervisor.stderr_relay" in words]


def ranks(job):
    """The ranks' processes, in order."""
    found = {}
    for process, words, environ in _described(job):
        rank = environ.get("OMPI_COMM_WORLD_RANK", environ.get("PMI_RANK", environ.get("RANK")))
        if rank and "/victims/" in " ".join(words):
            found[int(rank)] = process
    return [found[rank] for rank in sorted(found)]


def assert_ended(outcome, cause, culprits, status=75, frame=None):
    assert len(outcome.reports) == 1, outcome.log
    report = outcome.reports[0]
    assert (report["cause"], report["culprits"]) == (cause, culprits), outcome.log
    assert outcome.status == status or (isinstance(status, tuple) and outcome.status in status), outcome.log
    assert outcome.survivors == [], f"{outcome.survivors}\n{outcome.log}"
    assert outcome.log.count("hvdsafe: ending the job") == 1, outcome.log
    assert "internal error" not in outcome.log, outcome.log
    if frame:
        assert frame in stacks_of(report, culprits[0]), outcome.log
        assert frame in outcome.log[outcome.log.index("hvdsafe: ending the job") :], outcome.log
    return report


def stacks_of(report, rank):
    return json.dumps([group for group in report["stacks"] if rank in group["ranks"]])


def assert_finished(outcome, jobs, leaves=()):
    assert outcome.status == 0, outcome.log
    if leaves:
        assert [path.name for path in jobs.reports.glob("*/*")] == list(leaves), outcome.log
    else:
        assert not jobs.reports.exists(), f"{list(jobs.reports.rglob('*'))}\n{outcome.log}"
    assert outcome.survivors == [], f"{outcome.survivors}\n{outcome.log}"
    assert "internal error" not in outcome.log, outcome.log


def assert_survived(outcome, jobs, spared_by=None):
    """It finished while it was being watched: each rank had a monitor to its end, and a leader judged the job."""
    assert_finished(outcome, jobs)
    seen = jobs.debug_log.read_text() if jobs.debug_log.exists() else ""
    sizes = re.findall(r"assigned to a job of (\d+)", seen)
    assert sizes, f"no monitor ran\n{outcome.log}"
    watched = set(re.findall(r"monitor (\d+): leaving after step \d+; the rank has ended", seen))
    assert len(watched) == int(sizes[-1]) and ": judged " in seen, seen
    assert spared_by is None or re.search(f"no progress; .* is {spared_by}", seen), seen
