"""Finds the list of hosts in a command of mpirun, mpiexec or horovodrun, and makes the command again without some."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from hvdsafe.launchers.description import is_named

MPI_LAUNCHERS = ("mpirun", "mpiexec", "prterun", "orterun", "mpiexec.hydra")

# Options, without their dashes.
_LIST = {"H", "host", "hosts", "hostlist"}
_FILE = {"f", "hostfile", "machinefile", "default-hostfile"}
_SIZE = {"n", "np", "c", "num-proc"}
_PER_HOST = {"N", "npernode", "npersocket", "ppn", "perhost", "cpus-per-proc", "cpus-per-rank"}
_FIXED_PLACES = {"rf", "rankfile", "app", "configfile"}
_WITH_TWO_VALUES = {"mca", "gmca", "omca", "prtemca", "pmixmca", "gpmixmca", "env", "genv"}
# The values of the last ones may look like a program.
_WITH_VALUE = {*_LIST, *_FILE, *_SIZE, *_PER_HOST, "map-by", "rank-by", "launcher", "launcher-exec", "bootstrap", "x"}


class CannotLeaveOut(Exception):
    """Its text says why."""


class Option(NamedTuple):
    name: str
    value: str
    place: int  # of the word that ends with the value


class Entry(NamedTuple):
    text: str  # as the user wrote it
    host: str  # empty for a comment
    slots: int | None


class HostList(NamedTuple):
    command: Sequence[str]
    option: Option
    entries: Sequence[Entry]
    size: int  # the ranks that the command starts
    limits_ranks_per_host: bool
    unit: str = "ranks"

    @property
    def is_file(self) -> bool:
        return self.option.name in _FILE

    def slots(self, most_on_a_host: int) -> dict[str, int]:
        # Where the list does not tell, a host is trusted with as many ranks as any has run.
        slots = {}
        by_host: dict[str, list[int | None]] = {}
        for entry in self.entries:
            if entry.host:
                by_host.setdefault(entry.host, []).append(entry.slots)
        for host, counts in by_host.items():
            stated = sum(1 if count is None else count for count in counts)
            if counts == [None] and (self.is_file or self.limits_ranks_per_host):
                slots[host] = most_on_a_host
            else:
                slots[host] = min(stated, most_on_a_host) if self.limits_ranks_per_host else stated
        return slots

    def command_without(self, hosts: Collection[str], copy: Path) -> list[str]:
        """A host file is not changed, but written again as `copy`."""
        kept = [entry.text for entry in self.entries if entry.host not in hosts]
        if self.is_file:
            try:
                copy.write_bytes(os.fsencode("".join(kept)))
            except OSError as error:
                raise CannotLeaveOut(f"the host file cannot be copied to {copy} ({error.strerror})") from error
        command, place = list(self.command), self.option.place
        start = command[place][: len(command[place]) - len(self.option.value)]
        command[place] = start + (str(copy) if self.is_file else ",".join(kept))
        return command


def find(command: Sequence[str]) -> HostList | None:
    """Returns None if the command names no hosts.

    Raises CannotLeaveOut if it does in a way that must not be changed.
    """
    options = _launcher_options(command)
    lists = [option for option in options if option.name in _LIST | _FILE]
    if not lists:
        return None
    mapping = " ".join(option.value.lower() for option in options if option.name == "map-by")
    sizes = [int(option.value) for option in options if option.name in _SIZE and option.value.isdecimal()]
    if len(lists) > 1 or ":" in command:
        raise CannotLeaveOut("the command has several host lists or programs")
    if any(option.name in _FIXED_PLACES for option in options) or re.search(r"rankfile|seq", mapping):
        raise CannotLeaveOut("the command fixes each rank's host")
    if not sizes or not sizes[-1]:
        raise CannotLeaveOut("without -np, the job would have fewer ranks")
    texts = _lines(lists[0].value) if lists[0].name in _FILE else lists[0].value.split(",")
    is_limited = any(option.name in _PER_HOST for option in options) or bool(re.search(r"ppr:|pe=", mapping))
    return HostList(command, lists[0], [_entry(text) for text in texts], sizes[-1], is_limited)


def _is_launcher(word: str) -> bool:
    return is_named(os.path.basename(word), (*MPI_LAUNCHERS, "horovodrun"))


def _launcher_options(command: Sequence[str]) -> list[Option]:
    """Returns those up to the program, whose own options may have the same names."""
    place = next((index + 1 for index, word in enumerate(command) if _is_launcher(word)), len(command))
    options = []
    while place + 1 < len(command) and command[place].startswith("-") and command[place] != "--":
        name, equals, value = command[place].lstrip("-").partition("=")
        following = command[place + 1]
        if name in _WITH_TWO_VALUES:
            place += 1 if "=" in following else 2
        elif not equals and (name in _WITH_VALUE or not _is_option_or_program(following)):
            place, value = place + 1, following
        options.append(Option(name, value, place))
        place += 1
    return options


def _is_option_or_program(word: str) -> bool:
    return word.startswith("-") or is_program(word)


def is_program(word: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*|hvdsafe|.*\.(py|sh)", os.path.basename(word)) or shutil.which(word))


def _lines(path: str) -> list[str]:
    try:
        if not os.path.isfile(path):  # reading a pipe again could block
            raise CannotLeaveOut(f"the host file {path} is not a plain file")
        return os.fsdecode(Path(path).read_bytes()).splitlines(keepends=True)
    except OSError as error:
        raise CannotLeaveOut(f"the host file {path} cannot be read ({error.strerror})") from error


def _entry(text: str) -> Entry:
    # Open MPI and Horovod write `n1 slots=4` in a file, and all write `n1:4` elsewhere.
    content = text.lstrip("\ufeff").partition("#")[0].strip()
    if not content:
        return Entry(text, "", None)
    found = re.match(r"(?:[^@\s]+@)?(\w[\w.-]*)(?:\s*:\s*(\d+|\*|auto))?(?:$|[\s:])", content)
    if not found:
        raise CannotLeaveOut(f"'{content}' in the host list is not a plain host name")
    stated = re.search(r"\s(?:slots|cpu|count)\s*=\s*(\d+)", content, re.IGNORECASE)
    count = stated[1] if stated else found[2] or ""
    return Entry(text, found[1], int(count) if count.isdecimal() else None)
