"""Slurm's srun, and the job ids and names of all schedulers."""

from __future__ import annotations

import os
import re
from pathlib import Path

from hvdsafe.launchers.description import Launcher, Parent, lineage, parent_has_name, values_of
from hvdsafe.util import debug

STEP_DAEMON = "slurmstepd"
_JOB_IDS = ("SLURM_JOB_ID", "JOB_ID", "PBS_JOBID", "LSB_JOBID")
_JOB_NAMES = ("SLURM_JOB_NAME", "JOB_NAME", "PBS_JOBNAME", "LSB_JOBNAME")
# Without a name of the user's, a job is called after its first command, or after the way it was submitted.
_NO_NAME = re.compile(
    r"(ba|z|t?c)?sh|python[\d.]*|mpirun|mpiexec|torchrun|hvdsafe|env|sbatch|wrap|interactive|stdin|qr?login",
    re.IGNORECASE,
)


def job_name() -> str:
    """Returns the name that the user has given the scheduler, if any."""
    names = [os.environ.get(name, "") for job, name in zip(_JOB_IDS, _JOB_NAMES) if os.environ.get(job)]
    return next((name for name in names if name and not _NO_NAME.fullmatch(name)), "")


def job_id() -> str:
    return next((os.environ[name] for name in _JOB_IDS if os.environ.get(name)), "")


def job_identity() -> str:
    return values_of("PMIX_NAMESPACE", *_JOB_IDS, "SLURM_STEP_ID", "SLURM_RESTART_COUNT")


def _is_in_cgroup() -> bool:
    """Returns whether Slurm tracks this process by its cgroup, which it empties once the last task has exited."""
    with debug.ignoring(OSError):
        return "SLURM_JOB_ID" in os.environ and b"slurm" in Path("/proc/self/cgroup").read_bytes()
    return False


def _as_parent() -> Parent | None:
    # With cgroups, Slurm signals only the tasks themselves by default. Without them, it may signal every process.
    return Parent(signals_group=False) if _is_in_cgroup() and parent_has_name(STEP_DAEMON) else None


def _node_name(pid: int) -> str:
    # That of the task which Slurm has started, since a launcher may pass on the variables of another node.
    processes = lineage(pid)
    for process, parent in zip(processes, processes[1:]):
        if parent["name"] == STEP_DAEMON:
            return str((process["environ"] or {}).get("SLURMD_NODENAME", ""))
    return ""


LAUNCHER = Launcher(
    rank_and_size=("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    launch_identity=lambda: job_identity() if "SLURM_STEP_ID" in os.environ else None,
    as_parent=_as_parent,
    kills_leftovers=_is_in_cgroup,
    host_name=_node_name,
)
