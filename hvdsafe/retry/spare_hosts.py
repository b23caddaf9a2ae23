"""Chooses which blamed hosts the next attempt can do without."""

from __future__ import annotations

import ipaddress
import socket
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hvdsafe.launchers import host_lists, slurm_nodes
from hvdsafe.launchers.host_lists import CannotLeaveOut
from hvdsafe.util import debug, threads

_LOOKUP_LIMIT = 5.0
_THIS_HOST = "this host"


class Plan(NamedTuple):
    command: Sequence[str]
    left_out: Sequence[str] = ()
    kept: Sequence[str] = ()  # for each blamed host that stays, a sentence that says why


def addresses_of(name: str) -> set[str]:
    found = {_THIS_HOST} if _is_same_name(name, socket.gethostname()) else set()
    with debug.ignoring(OSError, UnicodeError):
        for address in socket.gethostbyname_ex(name)[2]:
            found.add(_THIS_HOST if ipaddress.ip_address(address).is_loopback else address)
    return found


def plan(
    command: Sequence[str],
    blamed: Sequence[str],
    most_on_a_host: int,
    copy: Path,
    look_up: Callable[[str], set[str]] = addresses_of,
) -> Plan:
    """The spare slots go to the first of `blamed`. A host file is written again as `copy`."""
    try:
        host_list = slurm_nodes.find(command) or host_lists.find(command) if blamed else None
        if host_list is None:
            return Plan(command)
        slots = host_list.slots(most_on_a_host)
        dropped: set[str] = set()
        left_out, kept = [], []
        for host in blamed:
            names = {name for name in slots if _is_same_name(name, host)} or _with_address_of(host, slots, look_up)
            remaining = sum(count for name, count in slots.items() if name not in dropped | names)
            if not names:
                kept.append(f"keeping {host}: no name or address in the host list is known to be that host")
            elif remaining < host_list.size:
                wanted = f"{host_list.size} {host_list.unit}"
                kept.append(f"keeping {host}: the other hosts have slots for {remaining} of {wanted}")
            else:
                dropped |= names
                left_out.append(host)
        return Plan(host_list.command_without(dropped, copy) if dropped else command, left_out, kept)
    except CannotLeaveOut as reason:
        return Plan(command, (), [f"keeping {', '.join(blamed)}: {reason}"])


def _is_same_name(one: str, other: str) -> bool:
    # A short name matches a full one, but full names in different domains are different hosts.
    shorter, longer = sorted((name.lower().rstrip(".") for name in (one, other)), key=len)
    return shorter == longer or (not shorter.isdecimal() and shorter == longer.partition(".")[0])


def _with_address_of(host: str, names: Collection[str], look_up: Callable[[str], set[str]]) -> set[str]:
    deadline = time.monotonic() + _LOOKUP_LIMIT

    def addresses(name: str) -> set[str]:
        left = deadline - time.monotonic()
        return (threads.run_within("lookup", left, partial(look_up, name)) if left > 0 else None) or set()

    own = addresses(host)
    return {name for name in names if own and own & addresses(name)}
