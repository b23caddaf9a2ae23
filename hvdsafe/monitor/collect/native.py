"""Prints the stacks of all threads of a process as JSON: `python -m hvdsafe.monitor.collect.native PID`.

With `--children PID...`, it prints a line for each process with the Python stack of its main thread.
It runs apart from the monitor, because attaching to a process in a wedged driver may never return.
"""

from __future__ import annotations

import errno
import json
import os
import sys
from typing import Any

from pystack.engine import NativeReportingMode, get_process_threads

from hvdsafe.model.evidence import NativeFrame, PythonFrame, TracedThread
from hvdsafe.util import codec

_FORBIDDEN = (errno.EPERM, errno.EACCES)


def _python_frames(thread: Any) -> list[PythonFrame]:
    return [PythonFrame(at.code.filename, at.code.location.lineno, at.code.scope) for at in thread.frames]


def stacks_of(pid: int) -> list[TracedThread]:
    traced = []
    for thread in get_process_threads(pid, native_mode=NativeReportingMode.ALL, locals=False):
        python = _python_frames(thread)
        native = [
            NativeFrame(at.symbol[:240], os.path.basename(at.library).replace(f": {pid}]", "]"))
            for at in thread.native_frames
            if not at.symbol.endswith("(inlined)") or "::" in at.symbol
        ]
        name = thread.name or str(thread.tid)
        traced.append(TracedThread(thread.tid, name, tuple(python), tuple(native), bool(thread.holds_the_gil)))
    return traced


def _is_forbidden(error: Exception) -> bool:
    # pystack passes the system's error on as text only.
    return isinstance(error, PermissionError) or any(os.strerror(code) in str(error) for code in _FORBIDDEN)


def print_main_threads(pids: list[int]) -> None:
    """Prints their stacks without stopping them, which would never return for one that waits for a dead mount."""
    for pid in pids:
        frames: list[PythonFrame] | None = []
        try:
            for thread in get_process_threads(pid, stop_process=False, locals=False):
                if thread.tid == pid or not frames:
                    frames = _python_frames(thread)
        except Exception as error:  # noqa: BLE001 - it is no Python, or has moved on while it was read
            frames = None if _is_forbidden(error) else []
        print(json.dumps([pid, frames]), flush=True)


def main(pid: int) -> None:
    try:
        json.dump(codec.encode(stacks_of(pid)), sys.stdout)
    except Exception as error:
        if _is_forbidden(error):
            print(error, file=sys.stderr)
            sys.exit(os.EX_NOPERM)
        raise


if __name__ == "__main__":
    if sys.argv[1] == "--children":
        print_main_threads(list(map(int, sys.argv[2:])))
    else:
        main(int(sys.argv[1]))
