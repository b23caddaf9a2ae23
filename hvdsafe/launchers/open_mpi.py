"""Open MPI's mpirun."""

from __future__ import annotations

import os

from hvdsafe.launchers.description import Launcher, Parent, parent_has_name, values_of

_RANK = "OMPI_COMM_WORLD_RANK"
_NAMES = ("mpirun", "mpiexec", "orterun", "orted", "prterun", "prte", "prted")


def _launch_identity() -> str | None:
    # Before version 5 the namespace has only 16 bits that differ, and the second name is a random key of the launch.
    return values_of("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports") if _RANK in os.environ else None


def _as_parent() -> Parent | None:
    return Parent(signals_group=True) if os.getpgrp() == os.getpid() and parent_has_name(*_NAMES) else None


LAUNCHER = Launcher(
    rank_and_size=(_RANK, "OMPI_COMM_WORLD_SIZE"),
    launch_identity=_launch_identity,
    as_parent=_as_parent,
    process_names=_NAMES,
)
