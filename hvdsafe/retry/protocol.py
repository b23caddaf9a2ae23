"""What `hvdsafe retry` tells its job through variables, and the lines by which the job answers on stderr.

stderr is the only way back that every launcher offers, whatever the firewalls and file systems. A line is
"hvdsafe retry TOKEN MESSAGE". Only the running attempt knows the token, so a log that quotes old lines does no harm.
"""

from __future__ import annotations

import json
import os
import re
import stat
import zlib
from collections.abc import Mapping
from typing import Any

from hvdsafe.util import debug

# Open MPI passes such names to other hosts unasked.
TOKEN_VARIABLE = "OMPI_MCA_hvdsafe_retry_token"
SAVED_VARIABLE = "OMPI_MCA_hvdsafe_retry_saved"  # the series that earlier attempts have saved, separated by commas
CARRIERS = {
    "HVDSAFE_ATTEMPT": "OMPI_MCA_hvdsafe_retry_attempt",
    "HVDSAFE_BLAMED_HOSTS": "OMPI_MCA_hvdsafe_retry_blamed_hosts",
}

# A rank's message is "ACT SERIES", and for LOADED also the file's version.
SAVED = "saved"  # once training was under way
PREPARED = "prepared"  # written before that
LOADED = "loaded"  # read before that
STOPPING = "stopping"  # with the status of a job that stops for its stop_signal, as this one is about to

# Many programs save again just after they have resumed, or repeat a step. Neither is progress.
FIRST_STEPS = 2
MAX_SERIES = 200
# TensorFlow names and renames its files in native code, so all its checkpoints are one series.
TENSORFLOW = "tensorflow"

_NUMBERED_WORD = re.compile(r"[a-zA-Z]*\d[a-zA-Z\d]*")


def line(message: str) -> str:
    """Returns the line for a message, or nothing if it could not reach retry."""
    token = os.environ.get(TOKEN_VARIABLE)
    with debug.ignoring(OSError):
        if token and not stat.S_ISREG(os.fstat(2).st_mode):
            return f"hvdsafe retry {token} {message}\n"
    return ""


def verdict_line(report: Mapping[str, Any], path: str | None, seconds_left: float) -> str:
    """`seconds_left` is how long a rescue may follow, in which retry must not kill the launcher."""
    told = {key: report[key] for key in ("cause", "summary", "exit_code")}
    return line(json.dumps({**told, "report": path, "seconds_left": seconds_left}))


def digest(text: str) -> str:
    """Returns a short checksum of a path or token, which keeps that out of reports and the environment."""
    return f"{zlib.crc32(text.encode(errors='backslashreplace')):08x}"


def series_of(path: str) -> str:
    """Returns one key for all checkpoints that differ only in the numbers in their name and their folder's."""
    parts = path.rsplit("/", 2)
    return digest("/".join([parts[0], *(_NUMBERED_WORD.sub("#", part) for part in parts[1:])]))
