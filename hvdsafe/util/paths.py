"""Absolute paths, also in a process whose working directory has been deleted."""

from __future__ import annotations

import os

from hvdsafe.util import debug


def working_directory() -> str:
    """Returns the working directory, or the temporary folder if that is gone."""
    with debug.ignoring(FileNotFoundError):
        return os.getcwd()
    import tempfile  # it is slow to import

    return tempfile.gettempdir()


def absolute(path: str | os.PathLike[str]) -> str:
    return os.path.normpath(os.path.join(working_directory(), path))
