"""DeepSpeed's launcher."""

from __future__ import annotations

import os

from hvdsafe.launchers.description import Launcher, Parent, ancestors

_MODULE = "deepspeed.launcher.launch"


def _is_in_use() -> bool:
    return all(name in os.environ for name in ("CROSS_RANK", "LOCAL_SIZE", "RANK"))


def _as_parent() -> Parent | None:
    command = next(ancestors(os.getpid(), "cmdline"), {}).get("cmdline") if _is_in_use() else None
    return Parent(signals_group=True) if _MODULE in (command or ()) else None  # it signals all of its descendants


LAUNCHER = Launcher(
    rank_and_size=("RANK", "WORLD_SIZE"),
    is_only_source=_is_in_use,
    as_parent=_as_parent,
    commands={"deepspeed": "deepspeed ... --module"},
)
