"""MPICH's launcher, Hydra."""

from __future__ import annotations

import os

from hvdsafe.launchers import slurm
from hvdsafe.launchers.description import Launcher, Parent, ancestors, parent_has_name
from hvdsafe.util import debug

_PROXY = "hydra_pmi_proxy"
_ADDRESS_OPTION = "--control-port"


def pmi_socket() -> int | None:
    """Returns the descriptor whose closing tells the launcher that this rank has died."""
    with debug.ignoring(KeyError, ValueError, OSError):
        descriptor = int(os.environ["PMI_FD"])
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
            return descriptor
    return None


def abort_job(descriptor: int, status: int) -> None:
    """Sends the PMI message of MPI_Abort."""
    # Hydra 4.3 leaves the other ranks running if it has collected a rank's status before that rank's socket closes.
    if "MPI_LOCALRANKID" in os.environ:  # srun gives ranks such a socket too, but speaks another protocol on it
        with debug.ignoring(OSError):
            os.write(descriptor, f"cmd=abort exitcode={status}\n".encode())


def _launch_identity() -> str | None:
    if "PMI_RANK" not in os.environ:
        return None
    # Hydra exports no job id, but all its proxies are told the same address to call back.
    for parent in ancestors(os.getpid(), "cmdline"):
        words = parent["cmdline"] or []
        if _ADDRESS_OPTION in words[:-1]:
            return str(words[words.index(_ADDRESS_OPTION) + 1])
    return slurm.job_identity()


def _as_parent() -> Parent | None:
    return Parent(signals_group=True) if os.getpgrp() == os.getpid() and parent_has_name(_PROXY) else None


LAUNCHER = Launcher(
    rank_and_size=("PMI_RANK", "PMI_SIZE"),
    launch_identity=_launch_identity,
    as_parent=_as_parent,
    process_names=(_PROXY,),
)
