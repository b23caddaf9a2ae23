"""Hooks for functions of modules that the program may import later or never. None is imported for them."""

from __future__ import annotations

import functools
import importlib.abc
import sys
from collections.abc import Iterable
from typing import Any, Callable, NamedTuple

from hvdsafe.frameworks import hooks
from hvdsafe.util import debug


class Place(NamedTuple):
    module: str
    owner: str  # a class, or empty for the module itself
    function: str
    # Both get the function's arguments.
    before: Callable[..., None] | None = None
    after: Callable[..., None] | None = None


class _Installer(importlib.abc.MetaPathFinder):
    """An import finder that finds nothing. Each import is its chance to hook what the imports before have defined."""

    def __init__(self) -> None:
        self.pending: dict[Callable[[Any], None], tuple[str, str, str]] = {}

    def find_spec(self, *_: object, **__: object) -> None:
        for action, (module_name, owner_name, name) in list(self.pending.items()):
            # Not getattr, which makes a lazy module import.
            module = sys.modules.get(module_name)
            owner = getattr(module, "__dict__", {}).get(owner_name) if owner_name else module
            is_defined = getattr(owner, "__dict__", {}).get(name) is not None
            if is_defined and self.pending.pop(action, None) is not None:  # another thread may have been first
                with debug.ignoring(*hooks.MISFITS):
                    action(owner)


_installer = _Installer()


def _telling(original: Callable[..., Any], place: Place) -> Callable[..., Any]:
    def hook(*arguments: Any, **keywords: Any) -> Any:
        _tell(place.before, arguments, keywords)
        try:
            result = original(*arguments, **keywords)
        except BaseException as error:
            hooks.hide_frame(error)
            raise
        _tell(place.after, arguments, keywords)
        return result

    vars(hook)["autograph_info__"] = None  # keeps AutoGraph from converting the hook
    return hooks.mark(hook, original)


def _tell(listener: Callable[..., None] | None, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    if listener is not None:
        with debug.ignoring(Exception):  # such as a tensor or an open file in place of a path
            listener(*arguments, **keywords)


def _hook(place: Place, owner: Any) -> None:
    setattr(owner, place.function, _telling(vars(owner)[place.function], place))


def install(places: Iterable[Place]) -> None:
    for place in places:
        when_defined(place.module, place.owner, place.function, functools.partial(_hook, place))


def when_defined(module: str, owner: str, name: str, action: Callable[[Any], None]) -> None:
    """Calls `action` once with the class `owner`, or with the module, as soon as that has `name`."""
    _installer.pending[action] = (module, owner, name)
    if _installer not in sys.meta_path:
        sys.meta_path.insert(0, _installer)
    _installer.find_spec()
