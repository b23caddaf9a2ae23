"""Starts hvdsafe's own helper processes with the parent's Python and its packages, and nothing of the user's."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Marks a rank's descendants, even those that have left its session and lost their parent.
OWNER_VARIABLE = "_HVDSAFE_OWNER"
START_LIMIT = 60.0
# It comes before all imports, since the caller waits for the pid and for the end of the output.
_DETACH = """import posix as os
pid = os.fork()
if pid:
    os.write(1, b"%d" % pid)
    os._exit(0)
os.dup2(os.open("/dev/null", os.O_WRONLY), 1)
"""
_PACKAGE_PARENT = str(Path(__file__).resolve().parents[2])


def module_words(module: str, folders: Sequence[str] = (), first: str = "") -> list[str]:
    """Returns Python's arguments.

    They act like `-m MODULE`, but finds this very hvdsafe whatever Python's path. `folders` are added to that path.
    """
    # What the package imports comes first, so that nothing beside it can stand in for the standard library.
    code = (
        first
        + f"import sys, typing, importlib, __future__; path = sys.path[:]; sys.path.insert(0, {_PACKAGE_PARENT!r}); "
    )
    code += f"import hvdsafe; sys.path[:] = path + {list(folders)!r}; "
    code += "import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    return ["-c", code, module]


def _holds_packages(folder: str) -> bool:
    """Returns whether packages are installed there. Under Spack or Nix, each package has such a folder of its own."""
    # The script's folder is left out, since it may hold a file with the name of a library.
    is_named_so = folder.rstrip("/").endswith(("site-packages", "dist-packages", ".egg"))
    return is_named_so or any(Path(folder).glob("*.dist-info"))


def start(module: str, *arguments: str, first: str = "", **popen_options: Any) -> subprocess.Popen[bytes]:
    folders = [os.path.abspath(folder) for folder in sys.path if _holds_packages(folder)]
    environment = {name: value for name, value in os.environ.items() if name not in (OWNER_VARIABLE, "PYTHONPATH")}
    command = [sys.executable, "-S", "-s", *module_words(module, folders, first), *arguments]
    return subprocess.Popen(command, cwd="/", env=environment, **popen_options)


def start_detached(module: str, *arguments: object, descriptors: Sequence[int], stderr: int | None) -> int:
    """Starts a module as an orphan, out of the user's os.wait(), and returns its pid. Raises OSError if that fails."""
    starter = start(
        module,
        *map(str, arguments),
        first=_DETACH,
        pass_fds=descriptors,
        start_new_session=True,  # launchers kill a rank's whole process group
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=stderr,
    )
    with starter:
        try:
            printed = starter.communicate(timeout=START_LIMIT)[0]
        except subprocess.TimeoutExpired as error:
            starter.kill()
            raise TimeoutError(f"{sys.executable} did not start within {START_LIMIT:g}s") from error
    if not printed.isdigit():
        raise ChildProcessError(f"{sys.executable} ended with status {starter.returncode}")
    return int(printed)
