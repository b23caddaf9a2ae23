"""The system call that a thread sleeps in, and the descriptors, path or process that it is about.

Reading these takes the right to ptrace, but stops nothing and touches no file system.
"""

from __future__ import annotations

import enum
import mmap
import os
import re
import struct
from pathlib import Path
from typing import NamedTuple

from hvdsafe.model.samples import Sleep
from hvdsafe.monitor.watch import procfs

_MOST_DESCRIPTORS = 64
_MOST_RESTARTED = 8  # descriptors; 9 is also the operation of a futex's wait
_LONGEST_PATH = 1024
_POLL_ENTRY = struct.Struct("ihh")
_CURRENT_FOLDER = -100
_WAITID_BY_PID = 1


class _About(enum.Enum):
    """What a call's first arguments are."""

    DESCRIPTOR = enum.auto()
    PATH = enum.auto()
    FOLDER_AND_PATH = enum.auto()
    POLL_LIST = enum.auto()
    SELECT_SETS = enum.auto()
    EPOLL = enum.auto()
    PID = enum.auto()
    KIND_AND_PID = enum.auto()
    LOCK = enum.auto()
    TIME = enum.auto()
    RESTART = enum.auto()  # the arguments are those of the call that a signal without a handler has interrupted


# Each call's number on x86-64 and on ARM64, which lacks the oldest calls.
_NUMBERS: dict[_About, dict[str, tuple[int, int | None]]] = {
    _About.DESCRIPTOR: {
        "read": (0, 63), "write": (1, 64), "close": (3, 57), "fstat": (5, 80), "pread": (17, 67), "pwrite": (18, 68),
        "readv": (19, 65), "writev": (20, 66), "sendfile": (40, 71), "connect": (42, 203), "accept": (43, 202),
        "sendto": (44, 206), "recvfrom": (45, 207), "sendmsg": (46, 211), "recvmsg": (47, 212), "fcntl": (72, 25),
        "flock": (73, 32), "fsync": (74, 82), "fdatasync": (75, 83), "ftruncate": (77, 46), "getdents": (217, 61),
        "accept4": (288, 242),
    },
    _About.PATH: {
        "open": (2, None), "stat": (4, None), "lstat": (6, None), "access": (21, None), "rename": (82, None),
        "mkdir": (83, None), "unlink": (87, None), "readlink": (89, None), "statfs": (137, 43),
    },
    _About.FOLDER_AND_PATH: {
        "openat": (257, 56), "mkdirat": (258, 34), "fstatat": (262, 79), "unlinkat": (263, 35), "renameat": (264, 38),
        "readlinkat": (267, 78), "faccessat": (269, 48), "renameat2": (316, 276), "statx": (332, 291),
    },
    _About.POLL_LIST: {"poll": (7, None), "ppoll": (271, 73)},
    _About.SELECT_SETS: {"select": (23, None), "pselect": (270, 72)},
    _About.EPOLL: {"epoll_wait": (232, None), "epoll_pwait": (281, 22)},
    _About.PID: {"wait4": (61, 260)},
    _About.KIND_AND_PID: {"waitid": (247, 95)},
    _About.RESTART: {"restart_syscall": (219, 128)},
    _About.LOCK: {"futex": (202, 98)},
    _About.TIME: {"nanosleep": (35, 101), "clock_nanosleep": (230, 115)},
}  # fmt: skip
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(os.uname().machine)
_CALLS = {both[_COLUMN]: about for about, calls in _NUMBERS.items() for both in calls.values() if _COLUMN is not None}


class Subject(NamedTuple):
    descriptors: tuple[int, ...] = ()
    path: str = ""
    child: int | None = None  # 0 for any


def current(pid: int, thread: int) -> str:
    """Returns the same text for as long as the thread stays in one call. Raises OSError."""
    return Path(f"/proc/{pid}/task/{thread}/syscall").read_text()


def _about(call: str) -> _About | None:
    number, *words = call.split()
    about = _CALLS.get(int(number)) if number.isdigit() else None
    if about is not _About.RESTART:
        return about
    # Only sleeps, futexes and poll are restarted so, and of those only poll begins with an address and a short count.
    is_poll = int(words[0], 16) >= mmap.PAGESIZE and 0 < int(words[1], 16) <= _MOST_RESTARTED
    return _About.POLL_LIST if is_poll else None


def sleep_of(pid: int, thread: int) -> tuple[Sleep, list[int]]:
    """Returns what the thread sleeps on, and the inodes of the sockets among that. Raises OSError."""
    call = current(pid, thread)
    about, subject = _about(call), subject_of(pid, call)
    targets = [os.readlink(f"/proc/{pid}/fd/{descriptor}") for descriptor in subject.descriptors]
    sockets = sorted(procfs.socket_inodes(targets))
    if about is _About.DESCRIPTOR:
        return Sleep.SOCKET if sockets else Sleep.CHILD if targets[0].startswith("pipe:") else Sleep.UNKNOWN, sockets
    if about in (_About.POLL_LIST, _About.SELECT_SETS, _About.EPOLL):
        return Sleep.POLL if targets else Sleep.TIMER, sockets  # up to Python 3.10, time.sleep is an empty select
    if subject.child is not None:
        return Sleep.CHILD, []
    return Sleep.LOCK if about is _About.LOCK else Sleep.TIMER if about is _About.TIME else Sleep.UNKNOWN, []


def subject_of(pid: int, call: str) -> Subject:
    """Raises OSError."""
    about, words = _about(call), call.split()[1:]
    if about in (None, _About.LOCK, _About.TIME):
        return Subject()
    first, second, third = (int(word, 16) for word in words[:3])
    if about is _About.DESCRIPTOR:
        return Subject(descriptors=(_as_int(first),))
    if about is _About.PATH:
        return Subject(path=_path(pid, _CURRENT_FOLDER, first))
    if about is _About.FOLDER_AND_PATH:
        return Subject(path=_path(pid, _as_int(first), second))
    if about is _About.POLL_LIST:
        entries = _memory(pid, first, min(second, _MOST_DESCRIPTORS) * _POLL_ENTRY.size)
        return Subject(descriptors=tuple(entry[0] for entry in _POLL_ENTRY.iter_unpack(entries) if entry[0] >= 0))
    if about is _About.SELECT_SETS:
        return Subject(descriptors=_selected(pid, min(_as_int(first), 1024), second or third))
    if about is _About.EPOLL:
        watched = re.findall(r"^tfd:\s+(\d+)", Path(f"/proc/{pid}/fdinfo/{_as_int(first)}").read_text(), re.MULTILINE)
        return Subject(descriptors=tuple(map(int, watched[:_MOST_DESCRIPTORS])))
    if about is _About.PID:
        return Subject(child=max(_as_int(first), 0))
    return Subject(child=_as_int(second) if first == _WAITID_BY_PID else 0)


def _as_int(register: int) -> int:
    return int.from_bytes((register & 0xFFFFFFFF).to_bytes(4, "little"), "little", signed=True)


def _memory(pid: int, address: int, size: int) -> bytes:
    if not address or not size:
        return b""
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)


def _selected(pid: int, count: int, address: int) -> tuple[int, ...]:
    bits = int.from_bytes(_memory(pid, address, (count + 7) // 8), "little")
    return tuple(number for number in range(count) if bits >> number & 1)[:_MOST_DESCRIPTORS]


def _path(pid: int, folder: int, address: int) -> str:
    name = _memory(pid, address, _LONGEST_PATH).partition(b"\0")[0].decode(errors="replace")
    if name.startswith("/"):
        return name
    base = os.readlink(f"/proc/{pid}/cwd" if folder == _CURRENT_FOLDER else f"/proc/{pid}/fd/{folder}")
    return os.path.join(base, name) if name else base
