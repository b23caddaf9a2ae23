"""RETURNN: finds its config, without importing it."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from hvdsafe.adapters.hooks import MISFITS


def find_config() -> Any:
    module = sys.modules.get("returnn.config")
    with contextlib.suppress(*MISFITS):
        return module and module.get_global_config(raise_exception=False)
    return None
