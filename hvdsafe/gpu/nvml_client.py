"""Connects a monitor to the NVML process of its job on this host, and starts that if there is none."""

from __future__ import annotations

import os
import socket
import subprocess

from hvdsafe.util import debug, linux, spawn


def connect(launch: str, debug_target: str) -> socket.socket:
    """Raises OSError."""
    # Another job may see other GPUs, and another container other pids. The kernel frees the name with its process.
    address = f"\0hvdsafe-nvml-{launch}-{os.stat('/proc/self/ns/pid').st_ino}"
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
