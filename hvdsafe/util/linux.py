"""Calls into Linux that Python, or an old C library, has no function for."""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import select
import signal
import socket
import struct
import time

ANY_TRACER = -1
ASKED_TO_END = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
HELPER_NAME = "hvdsafe-helper"
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_PTRACER = 0x59616D61
_MFD_CLOEXEC = 1
_MAP_FIXED = 0x10
_IP_MINTTL, _IPV6_MINHOPCOUNT = 21, 73
# glibc has a function for it only from 2.27 on.
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)


def memory_file(name: str) -> int:
    """Returns the descriptor of a new, empty file that has no path."""
    number = _SYS_MEMFD_CREATE.get(os.uname().machine)
    descriptor: int = _libc.syscall(number, name.encode(), _MFD_CLOEXEC) if number else -1
    if descriptor >= 0:
        return descriptor
    import tempfile  # only for kernels before 3.17; it is slow to import

    with tempfile.TemporaryFile(prefix=name) as file:
        return os.dup(file.fileno())


def remap(memory: mmap.mmap, descriptor: int | None) -> None:
    """Puts a shared file behind `memory`, or with None private zeros, while all views of it stay valid."""
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS if descriptor is None else mmap.MAP_SHARED
    source = -1 if descriptor is None else descriptor
    if _libc.mmap(address, len(memory), mmap.PROT_READ | mmap.PROT_WRITE, flags | _MAP_FIXED, source, 0) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def allow_tracer(pid: int) -> None:
    """Lets `pid` and its descendants read our stacks under Yama's ptrace_scope of 1. Each call replaces the last."""
    _libc.prctl(_PR_SET_PTRACER, ctypes.c_long(pid), 0, 0, 0)


def die_with_parent(parent: int) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_long(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)


def pause_after_python(seconds: float) -> None:
    """Keeps this process alive once Python has closed its files, until a signal comes, as one does after `seconds`."""
    if ctypes.pythonapi.Py_AtExit(_libc.pause) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(int(min(seconds, 1e9)))


def resume_on_activity(pipe: int) -> None:
    """Has the kernel continue this process, should it be stopped, when the pipe is written to or its writers close."""
    fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGCONT)
    fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)


def peer_of(descriptor: int) -> tuple[str, int] | None:
    """Returns the host and port to which it is connected, or None for all but a connected IPv4 or IPv6 socket."""
    # A socket object would not do: under a default timeout it makes the user's socket non-blocking.
    address = ctypes.create_string_buffer(28)  # struct sockaddr_in6, or the shorter sockaddr_in
    if _libc.getpeername(descriptor, address, ctypes.byref(ctypes.c_uint32(len(address)))) != 0:
        return None
    family, port, ipv4, ipv6 = struct.unpack_from("H2s4s16s", address.raw)
    host = {socket.AF_INET: ipv4, socket.AF_INET6: ipv6}.get(family)
    return (socket.inet_ntop(family, host), int.from_bytes(port, "big")) if host else None


def drop_incoming_packets(descriptor: int) -> None:
    """Keeps a TCP socket from learning anything more, even that its peer has closed."""
    # Hosts send with a time to live of 64. A socket filter would do the same, but newer kernels leave those to root.
    highest = ctypes.c_int(255)
    for level, option in ((socket.IPPROTO_IP, _IP_MINTTL), (socket.IPPROTO_IPV6, _IPV6_MINHOPCOUNT)):
        _libc.setsockopt(descriptor, level, option, ctypes.byref(highest), ctypes.sizeof(highest))


def is_own_users(connection: socket.socket) -> bool:
    """Returns whether the other end of a Unix socket belongs to the user of this process."""
    credentials = struct.Struct("iII")
    user = credentials.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))[1]
    return bool(user == os.geteuid())


def pipe_events(pipe: int, seconds: float = 0.0) -> int:
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    return next((events for _, events in poller.poll(1000 * seconds)), 0)


def await_empty(pipe: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while pipe_events(pipe) & select.POLLIN:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [], 1.0)


def ignore_signals_for_the_job() -> None:
    """Survives what schedulers send to every process of a job. Our helpers end when their rank does, and not before."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM"):
        signal.signal(getattr(signal, name), lambda *_: None)  # not SIG_IGN, which children would inherit


def take_helper_name() -> None:
    _libc.prctl(_PR_SET_NAME, HELPER_NAME.encode(), 0, 0, 0)


def become_helper() -> None:
    """Sets up a process that `spawn.start_detached` has started."""
    ignore_signals_for_the_job()
    take_helper_name()  # a rank that is process 1 adopts it all the same


def point_at_nothing(descriptor: int) -> None:
    nothing = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nothing, descriptor)
    os.close(nothing)
