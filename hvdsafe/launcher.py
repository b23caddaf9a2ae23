"""What the launcher's environment says about this process, before the backend can."""

from __future__ import annotations

import hashlib
import os
import re
import secrets
import time
from pathlib import Path

from hvdsafe.util import debug
from hvdsafe.util.text import say

_PYTORCH_RANK_AND_SIZE = ("RANK", "WORLD_SIZE")
# Slurm comes late: under mpirun inside an allocation, its variables describe the batch script. So may PyTorch's.
_RANK_AND_SIZE = (
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    _PYTORCH_RANK_AND_SIZE,
)
_MPI_LAUNCHERS = (b"mpirun", b"mpiexec", b"orterun", b"orted", b"prterun", b"prte", b"prted", b"hydra_pmi_proxy")
_SCHEDULER_JOB = ("SLURM_JOB_ID", "JOB_ID", "PBS_JOBID", "LSB_JOBID")
_GLOO_LAUNCH = ("HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT")
# Before version 5 the namespace has only 16 bits that differ, and the second name is a random key of the launch.
_OPEN_MPI_LAUNCH = ("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports")
_SCHEDULER_LAUNCH = ("PMIX_NAMESPACE", *_SCHEDULER_JOB, "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
_TORCHRUN_ID = "TORCHELASTIC_RUN_ID"
_TORCHRUN_ERROR_FILE = "TORCHELASTIC_ERROR_FILE"
_TORCHRUN_LAUNCH = ("MASTER_ADDR", "MASTER_PORT", _TORCHRUN_ID, "TORCHELASTIC_RESTART_COUNT")

TORCHRUN_NAMES = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
# By this `hvdsafe retry` knows its own job's word in the log. Open MPI passes such names to other hosts unasked.
RETRY_TOKEN_VARIABLE = "OMPI_MCA_hvdsafe_retry_token"


def rank_and_size() -> tuple[int, int]:
    # Where srun or mpirun starts torchrun, they count hosts.
    for rank, size in (_PYTORCH_RANK_AND_SIZE,) if is_under_torchrun() else _RANK_AND_SIZE:
        with debug.ignoring(ValueError):
            if 0 <= int(os.environ.get(rank, -1)) < int(os.environ.get(size, 0)):
                return int(os.environ[rank]), int(os.environ[size])
    return 0, 1


def is_under_torchrun() -> bool:
    return _TORCHRUN_ID in os.environ


def is_torchruns_child() -> bool:
    """With no script in between. torchrun itself lacks the variable that it gives to its workers."""
    if is_under_torchrun():
        with debug.ignoring(OSError):
            return f"{_TORCHRUN_ID}=".encode() not in Path(f"/proc/{os.getppid()}/environ").read_bytes()
    return False


def ranks_of_own_torchrun() -> range:
    """Empty under another launcher."""
    if is_under_torchrun():
        with debug.ignoring(KeyError, ValueError):
            first = int(os.environ["RANK"]) - int(os.environ["LOCAL_RANK"])
            return range(first, first + int(os.environ["LOCAL_WORLD_SIZE"]))
    return range(0)


def error_file() -> str | None:
    """Where torchrun looks for the reason why this rank has failed."""
    return os.environ.get(_TORCHRUN_ERROR_FILE) or None


def uses_gloo() -> bool:
    return os.environ.get("HOROVOD_CONTROLLER", "").lower() == "gloo"


def is_elastic() -> bool:
    return os.environ.get("HOROVOD_ELASTIC", "0") not in ("", "0")


def pmi_socket() -> int | None:
    """The descriptor whose closing tells MPICH's launcher that this rank has died."""
    with debug.ignoring(KeyError, ValueError, OSError):
        descriptor = int(os.environ["PMI_FD"])
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
            return descriptor
    return None


def mpi_launcher_of(pid: int) -> int | None:
    """The nearest ancestor that is mpirun or one of its daemons."""
    with debug.ignoring(OSError):
        while pid > 1:
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
            if Path(f"/proc/{pid}/comm").read_bytes().strip() in _MPI_LAUNCHERS:
                return pid
    return None


def launch_key() -> str:
    """The same on all ranks of one launch, and different between launches that run at the same time."""
    if rank_and_size()[1] == 1:
        return secrets.token_hex(4)
    return hashlib.sha256(os.fsencode(_launch_identity())).hexdigest()[:8]


def _launch_identity() -> str:
    """Only what the ranks' own launcher has set.

    The variables of a scheduler around it differ between hosts: mpirun starts the ranks on its own host itself, and
    reaches the others through a Slurm step, or through ssh, which passes on nothing.
    """
    if is_under_torchrun():
        # These may be the same for each launch. On a single host, torchrun's temporary folder tells launches apart.
        is_one_host = os.environ.get("GROUP_WORLD_SIZE") == "1"
        own_folder = Path(error_file() or "").parent.parent if is_one_host else ""
        return f"{_values_of(_TORCHRUN_LAUNCH)} {own_folder}"
    if "HOROVOD_GLOO_RENDEZVOUS_PORT" in os.environ:
        return _values_of(_GLOO_LAUNCH)
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        return _values_of(_OPEN_MPI_LAUNCH)
    if "SLURM_STEP_ID" not in os.environ and "PMI_RANK" not in os.environ:
        return _values_of(("MASTER_ADDR", "MASTER_PORT", *_SCHEDULER_LAUNCH))
    return _hydra_address() or _values_of(_SCHEDULER_LAUNCH)


def _values_of(names: tuple[str, ...]) -> str:
    return "\0".join(os.environ.get(name, "") for name in names)


def _hydra_address() -> str:
    # Hydra exports no job id, but all its proxies are told the same address to call back.
    pid = os.getppid()
    with debug.ignoring(OSError):
        while pid > 1 and "PMI_RANK" in os.environ:
            found = re.search(rb"--control-port\0([^\0]+)", Path(f"/proc/{pid}/cmdline").read_bytes())
            if found:
                return found[1].decode()
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return ""


def new_job_name() -> str:
    scheduler_id = next((os.environ[name] for name in _SCHEDULER_JOB if os.environ.get(name)), "")
    parts = (re.sub(r"[^\w.]", "_", scheduler_id)[:40], time.strftime("%Y%m%d-%H%M%S"), secrets.token_hex(2))
    return "-".join(filter(None, parts))


_warnings: set[str] = set()


def warn_once(warning: str) -> None:
    """For what is the same on all ranks: the first says it."""
    if warning not in _warnings:
        _warnings.add(warning)
        if rank_and_size()[0] == 0:
            say(f"warning: {warning}")
