"""What the ranks tell `hvdsafe retry` of the files that they save and load, and what retry tells them."""

from __future__ import annotations

import hashlib
import os
import re

# Open MPI passes such names to other hosts unasked.
SAVED_VARIABLE = "OMPI_MCA_hvdsafe_retry_saved"  # the series that earlier attempts have saved, separated by commas
CARRIERS = {
    "HVDSAFE_ATTEMPT": "OMPI_MCA_hvdsafe_retry_attempt",
    "HVDSAFE_BLAMED_HOSTS": "OMPI_MCA_hvdsafe_retry_blamed_hosts",
}

# A rank's line is "hvdsafe retry TOKEN ACT SERIES", and for LOADED also the file's version.
SAVED = "saved"  # once training was under way
PREPARED = "prepared"  # written before that
LOADED = "loaded"  # read before that

# Many programs save again just after they have resumed, or repeat a step. Neither is progress.
FIRST_STEPS = 2
MAX_SERIES = 200
CLOCK_SLACK = 2.0  # file systems round their times, and a file server has a clock of its own
# TensorFlow names and renames its files in native code, so all its checkpoints are one series.
TENSORFLOW = "tensorflow"

_NUMBERED_WORD = re.compile(r"[a-zA-Z]*\d[a-zA-Z\d]*")
_OTHER_FOLDER = re.compile(
    r"^/(proc|sys|dev)/(?!shm/)|/(\.?cache|__pycache__|wandb|mlruns|\.aim|\.cometml-runs|\.neptune|\.nv|\.triton)/"
    r"|/torchinductor_"
)
_OTHER_FILE = re.compile(
    r"\.(py|pyc|so|out|err|csv|tsv|jsonl|lock|pid)$|(?<![a-z])(logs?|cached?|history|metrics|stats|tfevents)(?![a-z])",
    re.IGNORECASE,
)


def digest(text: str) -> str:
    """Keeps the user's paths out of the log and the environment."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:10]


def series_of(path: str) -> str:
    """The same for checkpoints that differ only in the numbers in their own name and their folder's."""
    parts = path.rsplit("/", 2)
    return digest("/".join([parts[0], *(_NUMBERED_WORD.sub("#", part) for part in parts[1:])]))


def may_hold_state(path: str) -> bool:
    """Code, caches, logs and trackers' files are read back also by a program that starts from scratch."""
    return not _OTHER_FOLDER.search(path) and not _OTHER_FILE.search(os.path.basename(path))
