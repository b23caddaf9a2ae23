"""How a job tells `hvdsafe retry` its name and its receivers, which it may have from a config that retry cannot read.

Receivers are secrets, and launchers keep copies of stderr. So they go through a file, in a folder that retry has made
for its owner alone and removes again. That is in the home folder, which hosts commonly share.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hvdsafe.events.delivery import Receivers
from hvdsafe.jobdir import store
from hvdsafe.util import codec, debug

FOLDER_VARIABLE = "OMPI_MCA_hvdsafe_retry_folder"  # Open MPI passes such names to other hosts unasked
_FILE = "briefing.json"


@dataclass(frozen=True)
class Briefing:
    name: str
    receivers: Receivers


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    try:
        store.state_home().mkdir(parents=True, exist_ok=True)
        folder = tempfile.mkdtemp(prefix="retry-", dir=store.state_home())
    except OSError:  # with a full or read-only home, at least a job on this host finds it
        folder = tempfile.mkdtemp(prefix="hvdsafe-retry-")
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write(briefing: Briefing) -> None:
    """Does nothing outside retry. Raises OSError where the folder cannot be seen, since it never makes that."""
    folder = os.environ.get(FOLDER_VARIABLE)
    if folder:
        store.write_atomically(Path(folder, _FILE), json.dumps(codec.encode(briefing)))


def read(folder: Path) -> Briefing | None:
    with debug.ignoring(OSError, ValueError):
        return codec.decode(Briefing, json.loads((folder / _FILE).read_bytes()))
    return None
