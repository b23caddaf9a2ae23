"""Looks at the functions that a program hands to hvdsafe."""

from __future__ import annotations

import inspect
from typing import Callable

from hvdsafe.util import debug


def takes_an_argument(callback: Callable[..., object]) -> bool:
    try:
        parameters = inspect.signature(callback).parameters.values()
    except (TypeError, ValueError) as error:
        debug.ignored(error)
        return False
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return any(given.kind in positional and given.default is given.empty for given in parameters)
