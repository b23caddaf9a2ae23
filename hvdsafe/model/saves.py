"""Tells by its path what a file is for."""

from __future__ import annotations

import os
import re

CLOCK_SLACK = 2.0  # file systems round their times, and a file server has a clock of its own

_LOG_FILE = re.compile(r"\.(log|out|err)(\.\d+)?$|(?<![a-z])logs?\.txt$|tfevents", re.IGNORECASE)
_OTHER_FOLDER = re.compile(
    r"^/(proc|sys|dev)/(?!shm/)|/(\.?cache|__pycache__|wandb|mlruns|\.aim|\.cometml-runs|\.neptune|\.nv|\.triton)/"
    r"|/torchinductor_"
)
_OTHER_FILE = re.compile(
    r"\.(py|pyc|so|csv|tsv|jsonl|lock|pid)$|(?<![a-z])(logs?|cached?|history|metrics|stats)(?![a-z])",
    re.IGNORECASE,
)


def is_log(path: str) -> bool:
    return bool(_LOG_FILE.search(os.path.basename(path)))


def may_hold_state(path: str) -> bool:
    """Returns False for code, caches, logs and trackers' files, which a fresh start reads back too."""
    return not (_OTHER_FOLDER.search(path) or _OTHER_FILE.search(os.path.basename(path)) or is_log(path))
