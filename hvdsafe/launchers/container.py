"""A container that starts the rank itself, or through an init such as tini. All in it is killed with process 1."""

from __future__ import annotations

import itertools
import os
from typing import Any

from hvdsafe.launchers.description import Launcher, Parent, ancestors, parent_has_name

_INITS = ("tini", "tini-static", "docker-init", "dumb-init", "catatonit", "podman-init")
_HOST_INITS = ("systemd", "init")  # they adopt orphans, and do not end with them


def _ends_with_rank() -> bool:
    return os.getpid() == 1 or (os.getppid() == 1 and not parent_has_name(*_HOST_INITS))


def _as_parent() -> Parent | None:
    # A shell as process 1 may signal one process or the group.
    if os.getpid() != 1 and not (os.getppid() == 1 and parent_has_name(*_INITS)):
        return None
    return Parent(signals_group=any(map(_signals_group, ancestors(os.getpid(), "name", "cmdline", "environ"))))


def _signals_group(init: dict[str, Any]) -> bool:
    options = set(itertools.takewhile(lambda word: word.startswith("-"), (init["cmdline"] or [])[1:]))
    if init["name"] == "dumb-init":
        return options.isdisjoint(("-c", "--single-child"))
    return "-g" in options or "TINI_KILL_PROCESS_GROUP" in (init["environ"] or {})


LAUNCHER = Launcher(as_parent=_as_parent, kills_leftovers=_ends_with_rank)
