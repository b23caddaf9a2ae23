"""Lets the monitor end this process with a chosen status, even while a thread holds the GIL.

A signal could only kill it, and launchers would then report the signal instead of `exit_code`. So glibc is asked to
read from an eventfd in the background (aio_read) and to call `_exit` when that is done. The read lands in the very
field that holds the callback's argument: the number that the monitor writes is the exit status. No Python takes part.
"""

from __future__ import annotations

import ctypes
import errno
import os
from ctypes import c_char, c_int, c_size_t, c_void_p
from functools import partial

_SIGEV_THREAD = 2
_EFD_CLOEXEC = os.O_CLOEXEC


class _Request(ctypes.Structure):
    """struct aiocb with its struct sigevent, as on 64-bit glibc."""

    _fields_ = (
        ("descriptor", c_int),
        ("opcode", c_int),
        ("priority", c_int),
        ("buffer", c_void_p),
        ("length", c_size_t),
        ("argument", c_void_p),
        ("signal", c_int),
        ("notify", c_int),
        ("function", c_void_p),
        ("rest", c_char * 256),
    )


def arm() -> int | None:
    """The eventfd to write the status to. None where this cannot work, and SIGKILL has to do."""
    if not hasattr(ctypes.CDLL(None), "gnu_get_libc_version") or ctypes.sizeof(c_void_p) != 8:
        return None
    libc = ctypes.CDLL(None)
    descriptor: int = libc.eventfd(0, _EFD_CLOEXEC)
    if descriptor < 0:
        return None
    if _read_would_wait(descriptor):
        libc.calloc.restype = c_void_p
        address = libc.calloc(1, ctypes.sizeof(_Request))  # never freed: it must outlive the interpreter
        request = _Request.from_address(address)
        request.descriptor, request.buffer, request.length = descriptor, address + _Request.argument.offset, 8
        request.notify, request.function = _SIGEV_THREAD, ctypes.cast(libc._exit, c_void_p)
        if ctypes.CDLL("librt.so.1").aio_read(c_void_p(address)) == 0:
            return descriptor
    os.close(descriptor)
    return None


def _read_would_wait(descriptor: int) -> bool:
    """A read that failed would fire the switch. glibc tries pread, and read if that says ESPIPE."""
    os.set_blocking(descriptor, False)
    errors = []
    for attempt in (partial(os.pread, descriptor, 8, 0), partial(os.read, descriptor, 8)):
        try:
            attempt()
        except OSError as error:
            errors.append(error.errno)
    os.set_blocking(descriptor, True)
    return errors in ([errno.ESPIPE, errno.EAGAIN], [errno.EAGAIN, errno.EAGAIN])
