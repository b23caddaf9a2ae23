"""Makes a command of srun again without some of the allocation's nodes."""

from __future__ import annotations

import itertools
import os
import re
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from hvdsafe.launchers.host_lists import CannotLeaveOut, is_program

_LIMIT = 30.0  # seconds; arbitrary
_NODES = re.compile(r" (?:-N ?|--nodes[= ])(\d+) ")
_CHOOSES_NODES = re.compile(r" (-[wxrF]\S*|--(nodelist|exclude|relative|nodefile)(=\S*)?|:) ")


class NodeList(NamedTuple):
    """Has the methods of a HostList. Each node is one slot."""

    command: Sequence[str]
    nodes: Sequence[str]
    size: int  # the nodes that the command asks for
    unit: str = "nodes"

    def slots(self, most_on_a_host: int) -> dict[str, int]:
        return dict.fromkeys(self.nodes, 1)

    def command_without(self, hosts: Collection[str], copy: Path) -> list[str]:
        return [self.command[0], f"--exclude={','.join(sorted(hosts))}", *self.command[1:]]


def find(command: Sequence[str]) -> NodeList | None:
    """Returns None unless it is srun inside an allocation. Raises CannotLeaveOut if it must not be changed."""
    allocation = os.environ.get("SLURM_JOB_NODELIST")
    if not allocation or os.path.basename(command[0]) != "srun":
        return None
    options = " ".join(["", *itertools.takewhile(_is_before_program, command[1:]), ""])
    asked = _NODES.search(options)
    if _CHOOSES_NODES.search(options):
        raise CannotLeaveOut("the command chooses its nodes itself")
    if asked is None:
        raise CannotLeaveOut("without --nodes, srun takes all nodes of the job")
    try:
        names = subprocess.check_output(["scontrol", "show", "hostnames", allocation], text=True, timeout=_LIMIT)
    except (OSError, subprocess.SubprocessError) as error:
        raise CannotLeaveOut(f"scontrol does not list the job's nodes ({error})") from error
    return NodeList(command, names.split(), int(asked[1]))


def _is_before_program(word: str) -> bool:
    return word.startswith("-") or not is_program(word)
