"""Lets the monitor end the rank with a chosen status, even while a thread holds the GIL.

A signal could only kill it, and launchers would then report the signal instead of `exit_code`. So glibc is asked to
read from a pipe in the background (aio_read). The bytes land in the request's own description of what to do when it is
done: nothing, until the monitor's bytes change that to a call of `_exit` with their status. A read that fails or finds
the pipe closed therefore does nothing. No Python takes part.
"""

from __future__ import annotations

import ctypes
import errno
import os
import struct
import time
from ctypes import c_char, c_int, c_size_t, c_void_p

from hvdsafe.util import debug
from hvdsafe.util.descriptors import OwnedDescriptors

_SIGEV_NONE, _SIGEV_THREAD = 1, 2
_ORDER = struct.Struct("Qii")  # the fields from `argument` to `notify`
# struct aioinit with glibc's defaults, except that no thread idles. A forked child would count on one that it lacks.
_THREAD_SETTINGS = struct.pack("8i", 20, 64, 0, 0, 0, 0, -1, 0)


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


def fire(writer: int, status: int) -> None:
    os.write(writer, _ORDER.pack(status, 0, _SIGEV_THREAD))


class ExitSwitch:
    """The rank's side. `writer` is None where this cannot work, and SIGKILL has to do."""

    def __init__(self, descriptors: OwnedDescriptors) -> None:
        self.writer: int | None = None
        self._descriptors = descriptors
        libc = ctypes.CDLL(None)
        if not hasattr(libc, "gnu_get_libc_version") or ctypes.sizeof(c_void_p) != 8:
            return
        reader, writer = descriptors.pipe()
        libc.calloc.restype = c_void_p
        address = libc.calloc(1, ctypes.sizeof(_Request))  # never freed: it must outlive the interpreter
        request = _Request.from_address(address)
        request.descriptor, request.buffer, request.length = reader, address + _Request.argument.offset, _ORDER.size
        request.notify, request.function = _SIGEV_NONE, ctypes.cast(libc._exit, c_void_p)
        self._request, self._aio = c_void_p(address), ctypes.CDLL("librt.so.1")
        self._aio.aio_init(_THREAD_SETTINGS)
        if self._aio.aio_read(self._request) == 0:
            self.writer = writer

    def disarm(self) -> None:
        """Frees glibc's thread, of which it has only 20."""
        if self.writer is None or not self._descriptors.is_intact(self.writer):
            return
        with debug.ignoring(OSError):
            os.write(self.writer, _ORDER.pack(0, 0, _SIGEV_NONE))
        deadline = time.monotonic() + 1.0
        while self._aio.aio_error(self._request) == errno.EINPROGRESS and time.monotonic() < deadline:
            time.sleep(0.001)
