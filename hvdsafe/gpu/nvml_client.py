"""Connects a monitor to the NVML process of its job on this host, and starts that if there is none."""

from __future__ import annotations

import glob
import os
import socket
import subprocess
import zlib

from hvdsafe.util import debug, linux, spawn


def connect(launch: str, debug_target: str) -> socket.socket:
    """Raises OSError."""
    # Ranks share it only if they see the same pids and GPUs. A scheduler may confine each task to its own GPU.
    devices = sorted(path for path in glob.glob("/dev/nvidia[0-9]*") if os.access(path, os.R_OK))
    view = zlib.crc32(f"{os.stat('/proc/self/ns/pid').st_ino} {devices}".encode())
    address = f"\0hvdsafe-nvml-{launch}-{view}"  # the kernel frees the name with its process
    connection = socket.socket(socket.AF_UNIX)
    with socket.socket(socket.AF_UNIX) as listener:
        is_first = False
        with debug.ignoring(OSError):
            listener.bind(address)
            listener.listen(socket.SOMAXCONN)
            is_first = True
        connection.connect(address)  # before the process starts, which ends once it has no client
        if is_first:
            errors = None if debug.is_on() else subprocess.DEVNULL
            number = listener.fileno()
            spawn.start_detached("hvdsafe.gpu.nvml", debug_target, number, descriptors=[number], stderr=errors)
    if not linux.is_own_users(connection):
        raise PermissionError("another user has taken the name of the NVML process")
    return connection
