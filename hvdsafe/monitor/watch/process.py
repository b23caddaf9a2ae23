"""The rank's process as the kernel shows it: stopped or not, asked to end, and how it died."""

from __future__ import annotations

import ctypes
import fcntl
import os
import re
import signal
import struct
import time
from pathlib import Path
from typing import NamedTuple

from hvdsafe.model.state import Held
from hvdsafe.monitor.watch import procfs
from hvdsafe.util import debug, linux

_SYS_PIDFD_OPEN, _SYS_PIDFD_GETFD = 434, 438
_PIDFD_GET_INFO = 0xC040FF0B  # Linux 6.15 and later know the exit status after the parent has taken it
_PIDFD_INFO_EXIT = 8
_STATE, _FLAGS, _THREADS, _EXIT_CODE = 0, 6, 17, 49  # in /proc/PID/stat, after the name
_HELD = {b"T": Held.STOPPED, b"t": Held.STOPPED, b"D": Held.DISK_SLEEP}
_PF_EXITING = 4


class ProcessState(NamedTuple):
    held: Held = Held.NO
    is_exiting: bool = False
    is_dead: bool = False


class RankProcess:
    """Any thread may use it."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        # An open /proc file stays with its process, so a reused pid cannot fool us.
        self._stat = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        pidfd = ctypes.CDLL(None).syscall(_SYS_PIDFD_OPEN, pid, 0)
        self.pidfd: int | None = pidfd if pidfd >= 0 else None
        self._wait_status: int | None = None

    def look(self) -> ProcessState:
        try:
            fields = os.pread(self._stat, 4096, 0).rpartition(b")")[2].split()
        except OSError:
            return ProcessState(is_exiting=True, is_dead=True)
        is_zombie = fields[_STATE] in (b"Z", b"X")
        if is_zombie:
            self._wait_status = int(fields[_EXIT_CODE])
        return ProcessState(
            held=_HELD.get(fields[_STATE], Held.NO),
            is_exiting=bool(int(fields[_FLAGS]) & _PF_EXITING),
            is_dead=is_zombie and int(fields[_THREADS]) <= 1,
        )

    def status(self) -> int | None:
        """Returns the exit status, or minus the signal.

        None if the launcher was quicker and the kernel keeps no record.
        """
        if self._wait_status is None and self.pidfd is not None:
            info = bytearray(struct.pack("Q", _PIDFD_INFO_EXIT).ljust(64, b"\0"))
            with debug.ignoring(OSError):
                fcntl.ioctl(self.pidfd, _PIDFD_GET_INFO, info)
                if info[0] & _PIDFD_INFO_EXIT:
                    self._wait_status = struct.unpack_from("i", info, 60)[0]
        if self._wait_status is None:
            return None
        if os.WIFSIGNALED(self._wait_status):
            return -os.WTERMSIG(self._wait_status)
        return os.WEXITSTATUS(self._wait_status)

    def catches(self, number: int) -> bool:
        return procfs.has_signal(procfs.read_status(self.pid, self.pid), "SigCgt", number)

    def copy_connections(self) -> list[int]:
        """Returns descriptors that keep its TCP connections open. That takes Linux 5.6 and the right to trace it."""
        if self.pidfd is None:
            return []
        libc, connections = ctypes.CDLL(None), []
        for number, target in procfs.open_descriptors(self.pid).items():
            copy = libc.syscall(_SYS_PIDFD_GETFD, self.pidfd, number, 0) if target.startswith("socket:") else -1
            if copy < 0:
                continue
            if linux.peer_of(copy):
                connections.append(copy)
            else:
                os.close(copy)
        return connections

    def send(self, number: int | signal.Signals, thread: int | None = None) -> None:
        if not self.look().is_dead:
            with debug.ignoring(OSError):
                os.kill(thread or self.pid, number)

    def wait_for_death(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self.look().is_dead:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        return True


def count_oom_kills() -> int:
    """Counts those on this host, since it started."""
    with debug.ignoring(OSError):
        count = re.search(rb"^oom_kill (\d+)", Path("/proc/vmstat").read_bytes(), re.MULTILINE)
        if count:
            return int(count[1])
    return 0
