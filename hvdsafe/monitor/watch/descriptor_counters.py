"""Counts what the kernel keeps only for a whole process: the bytes of its sockets and open files, and its memory."""

from __future__ import annotations

import os
from collections.abc import Collection

import psutil

from hvdsafe.launchers.description import ancestors
from hvdsafe.model import saves
from hvdsafe.model.samples import Counters
from hvdsafe.monitor.watch import procfs, socket_counters
from hvdsafe.monitor.watch.socket_counters import Traffic
from hvdsafe.record import layout
from hvdsafe.util import debug

_NO_FILES = ("/dev/", "/proc/", "/sys/", "/memfd:")


class DescriptorCounters:
    def __init__(self, rank_pid: int) -> None:
        self.sees_sockets = True
        self._rank_pid = rank_pid
        self._traffic: dict[int, Traffic] = {}
        self._moved: dict[int, Counters] = {}  # by inode, between the last two readings
        self._silent: set[int] = set()
        self._ranks_sockets: set[int] = set()
        self._totals: dict[int, Counters] = {}
        self._offsets: dict[int, dict[tuple[int, int, str], int]] = {}
        self._servers: dict[int, int | None] = {}

    def read_sockets(self) -> None:
        earlier, self._traffic, self.sees_sockets = self._traffic, {}, False
        with debug.ignoring(OSError):
            self._traffic, self.sees_sockets = socket_counters.traffic_by_inode(), True
        self._moved = {inode: now.since(earlier.get(inode, Traffic())) for inode, now in self._traffic.items()}
        known = self._traffic.keys() & earlier.keys()
        self._silent = {inode for inode in known if self._traffic[inode].byte_count == earlier[inode].byte_count}

    def has_had_messages(self, inode: int) -> bool:
        return self._moved.get(inode, Counters()).messages > 0

    def is_silent(self, inode: int) -> bool:
        """Returns whether it is a TCP socket that has moved no byte between the last two readings."""
        return inode in self._silent

    def totals(self, owner: int, pids: Collection[int]) -> Counters:
        """Returns counters for these processes that never fall, whatever is closed or freed. The rank comes first."""
        opened: dict[tuple[int, int], str] = {}
        memory = 0
        for pid in pids:
            with debug.ignoring(OSError):
                memory += procfs.private_memory(pid)
                opened.update({(pid, number): target for number, target in procfs.open_descriptors(pid).items()})
        logs = {target for (_, number), target in opened.items() if number in (1, 2)}
        sockets = procfs.socket_inodes(set(opened.values()) - logs)
        if owner == self._rank_pid:
            self._ranks_sockets = sockets
        total = self._totals.get(owner, Counters()).plus(self._growth(owner, opened, logs))
        for inode in self._moved.keys() & (sockets if owner == self._rank_pid else sockets - self._ranks_sockets):
            total = total.plus(self._moved[inode])
        self._totals[owner] = total._replace(memory=max(total.memory, memory))
        return self._totals[owner]

    def _growth(self, owner: int, opened: dict[tuple[int, int], str], logs: set[str]) -> Counters:
        # A file's size would take a stat, which hangs on a dead mount.
        earlier, offsets = self._offsets.get(owner), {}
        for (pid, number), path in opened.items():
            if path.startswith("/") and (path.startswith("/dev/shm/") or not path.startswith(_NO_FILES)):
                with debug.ignoring(OSError):
                    offsets[pid, number, path] = procfs.write_offset(pid, number)
        self._offsets[owner] = offsets
        # Several descriptors may share one offset, as stdout and stderr do after 2>&1.
        grown: dict[str, int] = {}
        for key, offset in offsets.items() if earlier is not None else ():
            grown[key[2]] = max(grown.get(key[2], 0), offset - (earlier or {}).get(key, 0))
        log_growth = sum(count for path, count in grown.items() if path in logs or saves.is_log(path))
        return Counters(log_growth=log_growth, file_growth=sum(grown.values()) - log_growth)

    def server_of(self, inode: int) -> int | None:
        """Returns the pid at the other end of a socket: 0 if that is part of the job, and None if it cannot be seen."""
        if inode not in self._servers:
            peer = None
            with debug.ignoring(OSError):
                peer = socket_counters.peer_of(inode)
            if peer == 0:  # it has no other end, or that has not been accepted yet
                return None if inode in self._traffic else 0
            self._servers[inode] = self._holder_of(peer) if peer else None
        return self._servers[inode]

    def _holder_of(self, inode: int) -> int | None:
        # The work of a launcher's family is the job's own.
        above = {found["pid"] for found in ancestors(self._rank_pid, "pid")}
        for pid in sorted(set(psutil.pids()) - above):
            with debug.ignoring(OSError):
                targets = set(procfs.open_descriptors(pid).values())
                if inode in procfs.socket_inodes(targets):
                    is_a_rank = any(layout.FILE_NAME in target for target in targets)
                    return 0 if is_a_rank or pid == os.getpid() else pid
        return None
