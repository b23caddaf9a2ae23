"""The kernel's counters for one thread or process. Reading them stops nothing, and needs no ptrace."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from hvdsafe.model.samples import Counters, Sleep
from hvdsafe.util import debug

TICK = 1 / os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
_PF_EXITING = 4
_WAKEUPS = re.compile(rb"\nvoluntary_ctxt_switches:\s*(\d+)")
_IO_FIELDS = (b"rchar:", b"syscr:", b"wchar:", b"syscw:", b"read_bytes:", b"write_bytes:")
# By the kernel's function that a thread sleeps in.
_SLEEPS = (
    (re.compile(rb"futex"), Sleep.LOCK),
    (re.compile(rb"nanosleep"), Sleep.TIMER),
    (re.compile(rb"poll|select"), Sleep.POLL),
    (re.compile(rb"sk_\w*wait|wait_woken|tcp_|unix_|sock_"), Sleep.SOCKET),
    (re.compile(rb"do_wait|pipe_"), Sleep.CHILD),
)


class Task(NamedTuple):
    name: str
    started: float  # seconds after boot, rounded down to a TICK
    is_runnable: bool
    sleep: Sleep
    counters: Counters
    schedule: bytes  # stays the same for as long as the thread does not run
    lacks_io: bool
    children: tuple[int, ...]
    waits_for_disk: bool = False
    lacks_sleep: bool = False  # it sleeps, and the kernel does not say on what


class ThreadTime(NamedTuple):
    ran: float
    queued: float  # ready to run, without a core


def _read(path: str) -> bytes:
    # A third of the cost of open(), which matters with hundreds of threads.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 1 << 14)
    finally:
        os.close(descriptor)


def _read_if_there(path: str) -> bytes:
    with debug.ignoring(OSError):
        return _read(path)
    return b""


def schedule_of(folder: str) -> bytes:
    return _read_if_there(f"{folder}/schedstat")


def thread_times(pid: int) -> dict[int, ThreadTime]:
    """Returns the times of each thread, or nothing if the kernel does not count them."""
    times = {}
    with debug.ignoring(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            words = schedule_of(f"/proc/{pid}/task/{thread}").split()
            if words:
                times[int(thread)] = ThreadTime(int(words[0]) / 1e9, int(words[1]) / 1e9)
    return times


def read_task(folder: str, with_children: bool) -> Task:
    """Raises OSError if it has gone. `with_children` adds those that the process has waited for."""
    schedule, io = schedule_of(folder), read_io(folder)
    head, _, tail = _read(f"{folder}/stat").rpartition(b")")
    state, *words = tail.split()
    _, _, _, _, _, flags, faults, child_faults, major_faults, _, user, system, *rest = map(int, words[:19])
    child_user, child_system, started = rest[0], rest[1], rest[-1]
    if with_children:
        faults, user, system = faults + child_faults, user + child_user, system + child_system
    cpu, waited = (user + system) * TICK, 0.0
    if schedule and not schedule.startswith(b"0 0"):
        ran, waited = (int(word) / 1e9 for word in schedule.split()[:2])
        cpu = cpu if with_children else ran  # for a process, this file shows only the main thread
    wakeups = _WAKEUPS.search(_read(f"{folder}/status"))
    counters = Counters(cpu, cpu + waited, user, system, int(wakeups[1]) if wakeups else 0, faults + major_faults, *io)
    # Some file systems, such as those on FUSE, count no bytes for the pages of a memory map.
    counters = counters._replace(storage_read=counters.storage_read + major_faults * _PAGE)
    place = _read_if_there(f"{folder}/wchan")
    return Task(
        name=head.partition(b"(")[2].decode(errors="replace"),
        started=started * TICK,
        is_runnable=state == b"R",
        sleep=next((sleep for pattern, sleep in _SLEEPS if pattern.search(place)), Sleep.UNKNOWN),
        counters=counters,
        schedule=schedule,
        children=tuple(map(int, _read_if_there(f"{folder}/children").split())) if not with_children else (),
        lacks_io=not io and not flags & _PF_EXITING,
        waits_for_disk=state == b"D",
        lacks_sleep=state == b"S" and place in (b"", b"0"),
    )


def read_io(folder: str) -> list[int]:
    """Returns the counts in the order of `Counters`, or nothing if the kernel does not keep or show them."""
    words = _read_if_there(f"{folder}/io").split()
    counts = dict(zip(words[::2], words[1::2]))
    return [int(counts[name]) for name in _IO_FIELDS] if all(name in counts for name in _IO_FIELDS) else []


def read_status(pid: int, thread: int) -> str:
    """Returns the text of the thread's status file, or nothing if it has gone."""
    with debug.ignoring(OSError):
        return Path(f"/proc/{pid}/task/{thread}/status").read_text(errors="replace")
    return ""


def has_signal(status: str, mask_name: str, number: int) -> bool:
    """Returns whether the signal is in one of the masks of a status file, such as SigCgt."""
    mask = re.search(rf"^{mask_name}:\s*(\w+)", status, re.MULTILINE)
    return mask is not None and bool(int(mask[1], 16) >> (number - 1) & 1)


def open_descriptors(pid: int) -> dict[int, str]:
    """Returns what each leads to. Raises OSError."""
    targets = {}
    for number in os.listdir(f"/proc/{pid}/fd"):
        with debug.ignoring(FileNotFoundError):
            targets[int(number)] = os.readlink(f"/proc/{pid}/fd/{number}")
    return targets


def socket_inodes(targets: Iterable[str]) -> set[int]:
    return {int(target[len("socket:[") : -1]) for target in targets if target.startswith("socket:[")}


def write_offset(pid: int, descriptor: int) -> int:
    """Returns 0 for one that is not open for writing. Raises OSError."""
    found = re.search(rb"pos:\s*(\d+)\s+flags:\s*(\d+)", _read(f"/proc/{pid}/fdinfo/{descriptor}"))
    return int(found[1]) if found and int(found[2], 8) & os.O_ACCMODE != os.O_RDONLY else 0


def loaded_libraries(pid: int) -> str:
    """Returns the names of the files that it has mapped, one on each line. Raises OSError."""
    with open(f"/proc/{pid}/maps", errors="replace") as maps:
        return "".join({line.rpartition("/")[2] for line in maps})


def private_memory(pid: int) -> int:
    """Returns the resident bytes that belong to no file."""
    _, resident, shared, *_ = map(int, _read(f"/proc/{pid}/statm").split())
    return (resident - shared) * _PAGE
