"""Answers the core's questions about whichever launcher has started this process."""

from __future__ import annotations

import os
import re
import socket
import time
import zlib

from hvdsafe.launchers import (
    container,
    deepspeed,
    horovodrun,
    kubernetes,
    mpich,
    open_mpi,
    open_mpi_connection,
    slurm,
    torchrun,
)
from hvdsafe.launchers.description import FailureNote, Parent, ancestors, is_named, values_of
from hvdsafe.util import debug
from hvdsafe.util.text import say

# The innermost comes first: under mpirun inside an allocation, Slurm's variables describe the batch script.
_MODULES = (torchrun, deepspeed, horovodrun, open_mpi, mpich, slurm, kubernetes, container)
LAUNCHERS = tuple(module.LAUNCHER for module in _MODULES)


def rank_and_size() -> tuple[int, int]:
    # A batch script may set RANK and WORLD_SIZE for all ranks alike, so without their launcher those count last.
    by_trust = sorted(LAUNCHERS, key=lambda launcher: launcher.rank_and_size == torchrun.LAUNCHER.rank_and_size)
    asked = [launcher for launcher in LAUNCHERS if launcher.is_only_source()] or by_trust
    for rank, size in (launcher.rank_and_size for launcher in asked):
        with debug.ignoring(ValueError):
            if 0 <= int(os.environ.get(rank, -1)) < int(os.environ.get(size, 0)):
                return int(os.environ[rank]), int(os.environ[size])
    return 0, 1


def launch_key() -> str:
    """Returns a key that is the same on all ranks of one launch, and differs between launches."""
    if rank_and_size()[1] == 1:
        return os.urandom(4).hex()
    # Only the ranks' own launcher counts. The variables of a scheduler around it differ between hosts: mpirun starts
    # the ranks on its own host itself, and reaches the others through a Slurm step, or through ssh.
    identities = filter(None, (launcher.launch_identity() for launcher in LAUNCHERS))
    identity = next(identities, values_of("MASTER_ADDR", "MASTER_PORT") + slurm.job_identity())
    return f"{zlib.crc32(os.fsencode(identity)):08x}"


def parent() -> Parent | None:
    """Describes this process's parent, if that is a launcher whose signals are known. Those of a script are not."""
    return next(filter(None, (launcher.as_parent() for launcher in LAUNCHERS)), None)


def kills_leftovers() -> bool:
    return any(launcher.kills_leftovers() for launcher in LAUNCHERS)


def process_above(pid: int) -> int | None:
    """Returns the nearest ancestor that a scheduler may stop in order to suspend the job."""
    names = {name for launcher in LAUNCHERS for name in launcher.process_names}
    return next((found["pid"] for found in ancestors(pid, "pid", "name") if is_named(found["name"], names)), None)


def hold_connection(mailbox: int, copies: list[int]) -> None:
    """Keeps a dead rank's connection open until the launcher closes it."""
    open_mpi_connection.hold_until_closed(mailbox, copies)


def abort_job(launcher_socket: int, status: int) -> None:
    """Asks the launcher, over a dead rank's socket, to kill all ranks and exit with that status."""
    mpich.abort_job(launcher_socket, status)


def connections_to_peers(copies: list[int]) -> list[int]:
    """Returns those of a rank's connections that do not lead to the launcher."""
    return open_mpi_connection.to_peers(copies)


def summarized_ranks() -> set[int]:
    """Returns the ranks among which this rank's launcher looks for the root cause of a failure."""
    return {rank for launcher in LAUNCHERS for rank in launcher.summarized_ranks()}


def note_failure(failure: FailureNote) -> None:
    """Gives the launcher a reason for its summary. Raises OSError."""
    for launcher in LAUNCHERS:
        launcher.note_failure(failure)


def host_name(pid: int) -> str:
    """Returns the name by which the scheduler knows the host of that process, or else the host's own."""
    return next(filter(None, (launcher.host_name(pid) for launcher in LAUNCHERS)), socket.gethostname())


def words_before_run(command: str) -> str:
    """Returns how a launcher of that name is put before `hvdsafe run`. Empty if there is no such launcher."""
    return next((launcher.commands[command] for launcher in LAUNCHERS if command in launcher.commands), "")


def scheduled_name() -> str:
    return slurm.job_name()


def new_job_name() -> str:
    parts = (re.sub(r"[^\w.]", "_", slurm.job_id())[:40], time.strftime("%Y%m%d-%H%M%S"), os.urandom(2).hex())
    return "-".join(filter(None, parts))


_warnings: set[str] = set()


def warn_once(warning: str) -> None:
    """Prints a warning that would be the same on all ranks, once and only on the first."""
    if warning not in _warnings:
        _warnings.add(warning)
        if rank_and_size()[0] == 0:
            say(f"warning: {warning}")
