"""RETURNN: finds its config, without importing it."""

from __future__ import annotations

import sys
from typing import Any

from hvdsafe.adapters.hooks import MISFITS
from hvdsafe.util import debug


def find_config() -> Any:
    module = sys.modules.get("returnn.config") or sys.modules.get("Config")  # its name until 2020
    with debug.ignoring(*MISFITS):
        return module and module.get_global_config(raise_exception=False)
    return None
