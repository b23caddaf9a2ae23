"""Has Python write a byte for each signal that it handles to a pipe that the monitor reads.

That shows the monitor a Ctrl-C or SIGTERM even if its Python handler never gets to run. Python writes to the bare
number, so the pipe must be given up as soon as the program has closed it.
"""

from __future__ import annotations

import ctypes
import os
import signal
import threading

from hvdsafe.util import debug
from hvdsafe.util.descriptors import OwnedDescriptors, copy_from

_PendingCall = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_pending_calls: list[object] = []  # each must live until the main thread has made it


class SignalPipe:
    def __init__(self, descriptors: OwnedDescriptors) -> None:
        self._descriptors = descriptors
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._writer = descriptors.adopt_at_top(writer)
        self.reader = descriptors.adopt(reader)
        self._is_in_use = False

    @property
    def was_closed(self) -> bool:
        return self._is_in_use and not self._descriptors.is_intact(self._writer)

    def use(self) -> None:
        """Does nothing if the program has such a pipe of its own."""
        with debug.ignoring(ValueError):  # only the main thread may
            taken = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
            self._is_in_use = taken == -1
            if not self._is_in_use:
                signal.set_wakeup_fd(taken)

    def give_up(self) -> None:
        was_closed, was_in_use, self._is_in_use = self.was_closed, self._is_in_use, False
        if was_in_use and threading.current_thread() is threading.main_thread():
            self._unset()
        elif was_in_use:
            # The main thread may be in a long call, and until then the number must lead nowhere.
            if was_closed:
                with debug.ignoring(OSError), open(os.devnull, "wb") as nothing:
                    copy_from(self._writer, nothing.fileno())
            self._descriptors.disown(self._writer)
            self._descriptors.disown(self.reader)
            _pending_calls.append(_PendingCall(self._unset))
            ctypes.pythonapi.Py_AddPendingCall(_pending_calls[-1], None)

    def _unset(self, _: object = None) -> int:
        with debug.ignoring(ValueError, OSError):
            taken = signal.set_wakeup_fd(-1)
            if taken != self._writer:
                signal.set_wakeup_fd(taken)
        return 0
