"""Reads option values as people type them. Each parser raises ValueError with what it expected."""

from __future__ import annotations

import datetime
import difflib
import importlib.util
import math
import numbers
import os
import re
import shlex
import signal
from collections.abc import Iterable
from typing import Any

from hvdsafe.util import debug, paths

OFF = math.inf
LONGEST = 1e9  # seconds, or 31 years. A longer duration means no limit.

_YES = {"true", "yes", "y", "on", "1"}
_NO = {"false", "no", "n", "off", "0"}
_NEVER = {"off", "never", "no", "false", "disabled", "inf", "infinity"}
_NOTHING = {"none", "null"}  # what a template makes of a value that is missing
_UNITS = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
_SCHEME = r"[A-Za-z0-9][\w+.-]*://"
_DURATION_HELP = "expected seconds, or text such as 90s, 10m, 2h or 1:30:00, or 'off'"
_STOP_SIGNALS = ("SIGUSR1", "SIGUSR2", "SIGTERM", "SIGINT", "SIGHUP", "SIGXCPU", "SIGURG")


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def word(value: object) -> str:
    return str(value).strip().strip("'\"").strip().lower()


def unquoted(value: object) -> object:
    """Strips the quotes around a text, which a file of variables or a config may have passed on as they were typed."""
    found = re.fullmatch(r"""'([^']*)'|"([^"]*)\"""", value.strip()) if isinstance(value, str) else None
    return value if found is None else found[1] or found[2] or ""


def is_text_for_none(value: object) -> bool:
    return isinstance(value, str) and word(value) in _NOTHING


def seconds(value: object) -> float:
    if value is False:
        return OFF
    result: Any
    if isinstance(value, datetime.timedelta):
        result = value.total_seconds()
    elif not isinstance(value, bool) and isinstance(value, numbers.Real):
        result = value
    else:
        result = _seconds_in(word(value))
    if not result > 0:
        raise ValueError("a duration must be above zero; use 'off' for no limit.")
    return float(result) if result <= LONGEST else OFF


def _seconds_in(text: str) -> float:
    if text in _NEVER:
        return OFF
    if text in _NOTHING:
        raise ValueError("this could mean the default or no limit. Leave it out for the default, or write 'off'.")
    if re.fullmatch(rf"[+-]?{_NUMBER}", text):
        return float(text)
    clock = re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text)
    if clock:
        return sum(float(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1)))
    if re.fullmatch(r"\d+:\d\d", text):
        raise ValueError(f"this could mean hours or minutes; write {text}:00 or 0:{text.zfill(5)}.")
    if len(text) > 64 or not re.fullmatch(rf"(?:{_NUMBER}\s*[a-z]+\s*)+", text):
        raise ValueError(f"{_DURATION_HELP}.{suggestion(text, ('off', 'auto'))}")
    total = 0.0
    for amount, unit in re.findall(rf"({_NUMBER})\s*([a-z]+)", text):
        if unit not in _UNITS:
            raise ValueError(f"'{unit}' is not a unit; {_DURATION_HELP}.{suggestion(unit, _UNITS)}")
        total += float(amount) * _UNITS[unit]
    return total


def boolean(value: object) -> bool:
    text = word(value)
    if text not in _YES | _NO:
        raise ValueError(f"expected true or false (or yes, no, on, off, 1, 0).{suggestion(text, _YES | _NO)}")
    return text in _YES


def choice(value: object, choices: tuple[str, ...]) -> str:
    text = word(value)
    if text not in choices:
        raise ValueError(f"expected {' or '.join(map(repr, choices))}.{suggestion(text, choices)}")
    return text


def exit_code(value: object) -> int:
    match = re.fullmatch(r"(\d{1,3})(?:\.0*)?", word(value))
    if not match or not 1 <= int(match[1]) <= 255:
        raise ValueError("expected a whole number from 1 to 255; 0 would report success.")
    return int(match[1])


def path(value: object) -> str:
    if not isinstance(value, (str, os.PathLike)) or not str(value).strip() or "\0" in str(value):
        raise ValueError("expected a path.")
    text = word(value)
    if isinstance(value, str) and text.isalpha() and len(text) > 1 and text in _YES | _NO | _NEVER:
        raise ValueError(f"expected a path, and this reads as a switch. For a path of that name, write ./{value}.")
    return os.path.expanduser(os.fsdecode(value).strip())


def path_or_off(value: object) -> str:
    """Empty for off."""
    if word(value) == "1":
        raise ValueError("expected a path or 'off'. For a file of that name, write ./1.")
    return "" if word(value) in _NEVER | {"0"} else path(value)


def log_target(value: object) -> str:
    text = word(value)
    if text in _NO | _NEVER:
        return ""
    if text in _YES or text == debug.STDERR:
        return debug.STDERR
    if not isinstance(value, os.PathLike) and not re.search(r"[/.]", text):
        raise ValueError(f"expected true, false or a file such as debug.log.{suggestion(text, _YES | _NO)}")
    return paths.absolute(path(value))


def name(value: object) -> str:
    text = " ".join(str(value).split())
    if isinstance(value, bool) or not isinstance(value, (str, numbers.Real, os.PathLike)) or not 0 < len(text) <= 200:
        raise ValueError("expected a text of up to 200 characters.")
    return text


def interface(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\w.:/@-]+", value.strip()):
        raise ValueError("expected an interface name such as ib0, or a network such as 192.0.2.0/24.")
    return value.strip()


def ports(value: object) -> tuple[int, int]:
    text = "-".join(map(str, value)) if isinstance(value, (tuple, list)) else word(value)
    match = re.fullmatch(r"(\d{1,5})(?:\s*[-:]\s*(\d{1,5}))?", text)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= 65535:
        raise ValueError("expected a port or a range such as 20000-20100.")
    return int(match[1]), int(match[2] or match[1])


def address(value: object) -> tuple[str, int] | None:
    """Parses a port, on loopback unless a host is given. `:9400` means all interfaces, as it does for Prometheus."""
    text = ":".join(map(str, value)) if isinstance(value, (tuple, list)) else word(value)
    if text in _NEVER:
        return None
    match = re.fullmatch(r"(?:\[([0-9a-f:.]+)\]:|([\w.-]*):)?(\d{1,5})(?:\.0*)?", text)
    if not match or not 1 <= int(match[3]) <= 65535:
        raise ValueError("expected a port such as 9400, or an address and a port such as 0.0.0.0:9400 or [::]:9400.")
    host = match[1] or match[2]
    return "127.0.0.1" if host is None else host or "0.0.0.0", int(match[3])


def is_web_url(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def urls(value: object) -> tuple[str, ...]:
    """Parses URLs. They are secrets, so the errors quote none. A comma may also be part of a URL."""
    given = value if isinstance(value, (list, tuple)) else [value]
    if value is False or word(value) in _NEVER:
        return ()
    if not all(isinstance(text, str) for text in given):
        raise ValueError("expected a URL or a list of URLs.")
    parts = re.split(rf"\s+|[,;](?=['\"]?{_SCHEME})", " ".join(map(str, given)))
    found = tuple(dict.fromkeys(filter(None, (part.strip("'\",;") for part in parts))))
    for number, url in enumerate(found, 1):
        if not re.match(rf"{_SCHEME}.", url):
            raise ValueError(f"item {number} is no URL; expected https://..., or one of Apprise's such as mailto://...")
        if not is_web_url(url) and importlib.util.find_spec("apprise") is None:
            raise ValueError(f"URL {number} is not http(s), so it needs Apprise: pip install 'hvdsafe[notify]'.")
    return found


def shell_command(value: object) -> str:
    """Returns the command, or nothing for off. `false` is a command."""
    if value is False or word(value) == "off":
        return ""
    if not isinstance(value, str) or "\0" in value:
        raise ValueError("expected a shell command as one string; shlex.join makes one from a list.")
    command = value.strip()
    return shlex.quote(command) if os.path.isfile(command) else command  # a path with a space has lost its quotes


def limited_seconds(value: object) -> float:
    result = seconds(value)
    if result > 86400:
        raise ValueError("the job's end waits for this, so it needs a limit of at most a day.")
    return result


def stop_signal(value: object) -> int:
    text = str(int(value)) if isinstance(value, signal.Signals) else word(value).upper()
    if text.lower() in _NEVER:
        return 0
    for name in _STOP_SIGNALS:
        if text in (name, name[3:], str(int(signal.Signals[name]))):
            return int(signal.Signals[name])
    raise ValueError(f"expected one of {', '.join(_STOP_SIGNALS)}, or 'off'.{suggestion(text, _STOP_SIGNALS)}")
