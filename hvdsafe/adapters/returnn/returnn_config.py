"""RETURNN: finds its config, without importing it."""

from __future__ import annotations

import os
import sys
from typing import Any

from hvdsafe.adapters.hooks import MISFITS
from hvdsafe.util import debug


def find_config() -> Any:
    module = sys.modules.get("returnn.config") or sys.modules.get("Config")  # its name until 2020
    with debug.ignoring(*MISFITS):
        return module and module.get_global_config(raise_exception=False)
    return None


def file_name() -> str:
    """Returns that of the config, or nothing outside RETURNN."""
    files = getattr(find_config(), "files", None)
    return os.path.basename(files[0]) if files else ""
