"""Hooks for functions of modules that the program may import later or never. None is imported for them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from typing import Any, Callable, NamedTuple

import wrapt

from hvdsafe.adapters import hooks
from hvdsafe.util import debug


class Place(NamedTuple):
    module: str
    owner: str  # a class, or empty for the module itself
    function: str
    # These get the function's arguments.
    before: Callable[..., None] | None = None
    after: Callable[..., None] | None = None
    on_error: Callable[..., None] | None = None


def _telling(original: Callable[..., Any], place: Place) -> Callable[..., Any]:
    def hook(*arguments: Any, **keywords: Any) -> Any:
        _tell(place.before, arguments, keywords)
        try:
            result = original(*arguments, **keywords)
        except BaseException as error:
            _tell(place.on_error, arguments, keywords)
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
    """Calls `action` with the class `owner`, or with the module, once that is imported and if it has `name`."""

    def on_import(imported: Any) -> None:
        with debug.ignoring(*hooks.MISFITS):
            found = vars(imported)[owner] if owner else imported  # not getattr, which makes a lazy module import
            if vars(found).get(name) is not None:
                action(found)

    wrapt.register_post_import_hook(on_import, module)


def replace_everywhere(name: str, around: Callable[[functools.partial[Any]], Any], home: Any) -> None:
    """Hands each call of a module's function to `around`, also from modules that have imported it by name."""
    original = getattr(home, name)

    def hook(*arguments: Any, **keywords: Any) -> Any:
        return around(functools.partial(original, *arguments, **keywords))

    hooks.mark(hook, original)
    for module in list(sys.modules.values()):
        with debug.ignoring(AttributeError):
            names = object.__getattribute__(module, "__dict__")  # any other way would load a lazy module
            if names.get(name) is original:
                names[name] = hook
