"""Starts hvdsafe's own helper processes with the parent's Python and its packages, and nothing of the user's."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from hvdsafe.record.control import OWNER_VARIABLE

_PACKAGE_PARENT = str(Path(__file__).resolve().parent.parent)


def start(module: str, *arguments: str, **popen_options: Any) -> subprocess.Popen[bytes]:
    # The script's folder may hold a random.py or a queue.py, so only folders that hold our dependencies are passed on.
    needed = ("zmq", "psutil", "pystack", "pynvml.py")
    folders = [os.path.abspath(folder) for folder in sys.path if any(Path(folder, name).exists() for name in needed)]
    # After the standard library, where Python would put them too.
    bootstrap = f"import sys; sys.path += {[*folders, _PACKAGE_PARENT]!r}; import runpy; "
    bootstrap += "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    environment = {name: value for name, value in os.environ.items() if name not in (OWNER_VARIABLE, "PYTHONPATH")}
    command = [sys.executable, "-S", "-s", "-c", bootstrap, module, *arguments]
    return subprocess.Popen(command, cwd="/", env=environment, **popen_options)
