"""Runs a job under a time limit and finds out how it ended: status, log, report, and what it left running."""

from __future__ import annotations

import importlib.util
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from hvdsafe.errors import UsageError
from hvdsafe.jobdir import store
from hvdsafe.launchers import torchrun
from hvdsafe.report.build import Report
from hvdsafe.util import debug
from hvdsafe.util.processes import kill_all

_MARK = "_HVDSAFE_LAUNCH"
# Open MPI refuses root, and more ranks than cores, unless told otherwise. MPICH ignores these.
_LOCAL_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def beside_python(program: str) -> str | None:
    """Finds a program.

    The one of this Python's environment comes first, since that is the MPI that Horovod was built with.
    """
    return shutil.which(program, path=os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")]))


def local_launcher(ranks: int) -> list[str]:
    mpirun = beside_python("mpirun")
    if mpirun:
        # Open MPI 3 knows no variable for this.
        as_root = ["--allow-run-as-root"] if os.geteuid() == 0 and beside_python("orterun") else []
        return [mpirun, *as_root, "-np", str(ranks), "--bind-to", "none"]
    horovodrun = beside_python("horovodrun")
    if horovodrun:
        return [horovodrun, "--gloo", "-np", str(ranks)]
    raise UsageError("Neither mpirun nor horovodrun was found. Put one on PATH, or give a launch command after --.")


def local_torchrun(ranks: int) -> list[str]:
    """Like the other launchers, it takes a whole command. Old versions look at their workers only every 5 s."""
    settings = ["--standalone", f"--nproc_per_node={ranks}", "--monitor_interval=0.1", "--no_python"]
    return [sys.executable, "-m", "torch.distributed.run", *settings]


def is_torchrun(command: Sequence[str]) -> bool:
    return any(os.path.basename(word) in torchrun.LAUNCHER.commands for word in command)


def installed_backend() -> str:
    has_only_torch = importlib.util.find_spec("torch") and not importlib.util.find_spec("horovod")
    return "torch" if has_only_torch else "horovod"


class Outcome(NamedTuple):
    status: int | None  # None if the job had to be killed at the time limit
    log: str
    reports: list[Report]
    survivors: list[str]
    ended_on: float  # time.time()


class Launch:
    """A context manager: whatever is left of the job at the end is killed."""

    def __init__(
        self, command: Sequence[str], reports: Path, environment: Mapping[str, str] = {}, cwd: Path | None = None
    ) -> None:
        self._reports, self._mark = reports, secrets.token_hex(8)
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - closed in __exit__
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
        full = {**_LOCAL_MPI, **os.environ, "PATH": path, **environment, _MARK: self._mark}
        self.process = subprocess.Popen(
            command,
            env=full,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def __enter__(self) -> Launch:
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.poll() is None:
            self.process.terminate()  # lets the launcher reach the ranks on other hosts
            with debug.ignoring(subprocess.TimeoutExpired):
                self.process.wait(3)
        kill_all(self.processes())
        self.process.kill()
        self.process.wait(10)
        self._log.close()

    @property
    def log(self) -> str:
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def processes(self) -> list[psutil.Process]:
        """Returns all on this host that descend from this launch."""
        found = []
        for process in psutil.process_iter():
            with debug.ignoring(psutil.Error):
                if process.environ().get(_MARK) == self._mark:
                    found.append(process)
        return found

    def finish(self, seconds: float, grace: float = 3.0) -> Outcome:
        """Waits for the launcher, and `grace` more for the monitors, which follow their ranks."""
        status = None
        with debug.ignoring(subprocess.TimeoutExpired):
            status = self.process.wait(seconds)
        ended_on, deadline = time.time(), time.monotonic() + grace
        while self.processes() and time.monotonic() < deadline:
            time.sleep(0.02)
        survivors = []
        for process in self.processes():
            with debug.ignoring(psutil.Error):
                survivors.append(f"{process.pid} {' '.join(process.cmdline())[-100:]}")
        reports = [store.read_report(path) for path in sorted(self._reports.glob(f"*/{store.REPORT}"))]
        return Outcome(status, self.log, reports, survivors, ended_on)
