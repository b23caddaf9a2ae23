"""Says which file, socket, pipe or child the threads of a process are blocked on."""

from __future__ import annotations

import os
import time
from collections.abc import Collection
from typing import NamedTuple

import psutil

from hvdsafe.model.evidence import Blocker
from hvdsafe.monitor.watch import procfs, system_calls
from hvdsafe.util import debug, processes
from hvdsafe.util.text import shorten

_BETWEEN_LOOKS = 0.02  # a call that has not returned by then is no passing one
_MOST_THREADS = 2048
_MOST_BLOCKERS = 4
_STREAMS = {0: "standard input", 1: "standard output", 2: "standard error"}


class _Target(NamedTuple):
    words: str = ""
    is_file: bool = False
    children: tuple[int, ...] = ()


def find(pid: int, awaited: Collection[int]) -> tuple[Blocker, ...]:
    """Returns the blockers of the awaited threads, and for any other that is blocked on a file, as a framework's
    readers may be.
    """
    calls = {}
    with debug.ignoring(OSError):
        for thread in map(int, os.listdir(f"/proc/{pid}/task")[:_MOST_THREADS]):
            with debug.ignoring(OSError):
                call = system_calls.current(pid, thread)
                subject = system_calls.subject_of(pid, call)
                if subject != system_calls.Subject() and (thread in awaited or _is_about_a_file(pid, subject)):
                    calls[thread] = call, subject
    if calls:
        time.sleep(_BETWEEN_LOOKS)
    found: dict[str, Blocker] = {}
    for thread in sorted(calls, key=lambda thread: (thread not in awaited, thread)):
        with debug.ignoring(OSError, psutil.Error):
            call, subject = calls[thread]
            if len(found) < _MOST_BLOCKERS and system_calls.current(pid, thread) == call:
                target = _target(pid, subject)
                name = "main" if thread == pid else str(thread)
                blocker = Blocker(name, shorten(target.words, 300), thread in awaited, target.is_file, target.children)
                if target.words:
                    found.setdefault(target.words, blocker)
    return tuple(found.values())


def _opened(pid: int, descriptor: int) -> str:
    return os.readlink(f"/proc/{pid}/fd/{descriptor}").encode(errors="replace").decode()


def _is_about_a_file(pid: int, subject: system_calls.Subject) -> bool:
    path = _opened(pid, subject.descriptors[0]) if len(subject.descriptors) == 1 else subject.path
    return path.startswith("/") and not path.startswith(("/dev/", "/proc/", "/sys/"))


def _target(pid: int, subject: system_calls.Subject) -> _Target:
    if subject.path:
        return _Target(f"the file {subject.path}", is_file=True)
    if subject.child is not None:
        children = [subject.child] if subject.child else processes.children_by_parent().get(pid, [])
        return _Target(name_children(children), children=tuple(children))
    targets = [_behind(pid, descriptor) for descriptor in subject.descriptors[:8]]
    words = list(dict.fromkeys(target.words for target in targets if target.words))
    return _Target(
        " or ".join(words[:2]) + (" or others" if words[2:] else ""),
        any(target.is_file for target in targets),
        tuple(sorted({child for target in targets for child in target.children})),
    )


def _behind(pid: int, descriptor: int) -> _Target:
    opened = _opened(pid, descriptor)
    if descriptor in _STREAMS:
        return _Target(f"its {_STREAMS[descriptor]}" + (f", {opened}" if opened.startswith("/") else ""))
    if opened.startswith("/"):
        is_device = opened.startswith("/dev/") and not opened.startswith("/dev/shm/")
        return _Target(f"the {'device' if is_device else 'file'} {opened}", is_file=not is_device)
    if opened.startswith("socket:"):
        return _Target(_socket(pid, descriptor))
    if opened.startswith("pipe:"):
        descendants = processes.family_of(pid, processes.children_by_parent()) - {pid}
        children = [child for child in sorted(descendants) if _holds(child, opened)]
        return _Target(f"a pipe to {name_children(children)}" if children else "a pipe", children=tuple(children))
    return _Target()  # such as an eventfd, which tells the reader nothing


def _holds(pid: int, opened: str) -> bool:
    with debug.ignoring(OSError):
        return opened in procfs.open_descriptors(pid).values()
    return False


def name_children(pids: Collection[int]) -> str:
    if len(pids) != 1:
        return f"{len(pids)} child processes"
    (pid,) = pids
    return f"child process {pid} ({psutil.Process(pid).name()})"


def _socket(pid: int, descriptor: int) -> str:
    process = psutil.Process(pid)
    list_sockets = process.net_connections if psutil.version_info >= (6,) else process.connections
    for found in list_sockets("all"):
        address = found.raddr or found.laddr
        if found.fd == descriptor and address:
            place = address if isinstance(address, str) else f"{address.ip} port {address.port}"
            return f"the connection to {place}" if found.raddr else f"the socket at {place}"
    return "a local socket"
