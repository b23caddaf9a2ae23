"""The debug log: what hvdsafe saw and decided, and each error that it passed over.

It does not use `logging`, whose locks a hung thread may hold and whose handlers are the program's.
"""

from __future__ import annotations

import contextlib
import os
import time
from types import TracebackType

from hvdsafe.util import scrub

STDERR = "stderr"
_REPEAT_AFTER = 10.0  # an error that comes on every look is logged only this often


class _Log:
    def __init__(self) -> None:
        self.target = self.label = ""
        self.errors_logged_at: dict[tuple[str, int, type], float] = {}


_log = _Log()


def configure(target: str, label: str) -> None:
    """`target` is STDERR, the path of a file to append to, or empty for no log."""
    _log.target, _log.label = target, label


def is_on() -> bool:
    return bool(_log.target)


def log(message: str) -> None:
    if not _log.target:
        return
    now = time.time()
    stamp = time.strftime("%H:%M:%S", time.localtime(now)) + f".{int(now % 1 * 1000):03}"
    line = f"hvdsafe debug {stamp} {_log.label}: ".encode() + scrub.text(message).encode("unicode_escape") + b"\n"
    with contextlib.suppress(OSError):  # there is nowhere left to say it
        if _log.target == STDERR:
            os.write(2, line)
        else:
            with open(_log.target, "ab") as file:
                file.write(line)


def place_of(error: BaseException) -> tuple[str, int]:
    """Returns the innermost file and line of hvdsafe's that the error passed through."""
    place, trace = ("?", 0), error.__traceback__
    while trace is not None:
        if str(trace.tb_frame.f_globals.get("__package__")).startswith("hvdsafe"):
            place = (os.path.basename(trace.tb_frame.f_code.co_filename), trace.tb_lineno)
        trace = trace.tb_next
    return place


def ignored(error: BaseException) -> None:
    if _log.target:
        file, line = place_of(error)
        key, now = (file, line, type(error)), time.monotonic()
        if now - _log.errors_logged_at.get(key, -_REPEAT_AFTER) >= _REPEAT_AFTER:
            _log.errors_logged_at[key] = now
            log(f"ignored {error!r} at {file}:{line}")


class ignoring:
    """`contextlib.suppress`, with a line in the debug log."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(error, self._kinds):
            return False
        ignored(error)
        return True
