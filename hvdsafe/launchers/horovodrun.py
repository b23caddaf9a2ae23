"""horovodrun with Gloo. With MPI, it starts mpirun."""

from __future__ import annotations

import os

from hvdsafe.launchers.description import Launcher, values_of

_RENDEZVOUS_PORT = "HOROVOD_GLOO_RENDEZVOUS_PORT"


def uses_gloo() -> bool:
    return os.environ.get("HOROVOD_CONTROLLER", "").lower() == "gloo"


def is_elastic() -> bool:
    return os.environ.get("HOROVOD_ELASTIC", "0") not in ("", "0")


def _launch_identity() -> str | None:
    return values_of("HOROVOD_GLOO_RENDEZVOUS_ADDR", _RENDEZVOUS_PORT) if _RENDEZVOUS_PORT in os.environ else None


LAUNCHER = Launcher(rank_and_size=("HOROVOD_RANK", "HOROVOD_SIZE"), launch_identity=_launch_identity)
