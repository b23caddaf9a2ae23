"""The newest releases that the tests have run on. A test keeps this in step with their environments."""

from __future__ import annotations

import contextlib
import platform
import re
import sys

NEWEST_PYTHON = "3.14"
NEWEST = {
    "accelerate": "1.16",
    "deepspeed": "0.20",
    "horovod": "0.28",
    "lightning": "2.6",
    "pytorch-lightning": "2.6",
    "returnn": "1.20261022",
    "tensorflow": "2.19",
    "tensorflow-cpu": "2.19",
    "tf-keras": "2.19",
    "torch": "2.16",
    "transformers": "5.27",
}


def untested() -> list[tuple[str, str, str]]:
    """Returns the name, the installed version and the newest tested one, for all that is newer. It imports none."""
    found = [("Python", platform.python_version(), NEWEST_PYTHON)]
    if sys.version_info >= (3, 8):  # no later release of any of them installs on an older one
        from importlib import metadata

        for name, newest in NEWEST.items():
            with contextlib.suppress(metadata.PackageNotFoundError):
                found.append((name, metadata.version(name), newest))
    return [(name, version, newest) for name, version, newest in found if _release(version) > _release(newest)]


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
