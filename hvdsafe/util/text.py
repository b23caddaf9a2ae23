"""How durations, rank lists and users' text are written."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable

from hvdsafe.util import debug, scrub


def duration(seconds: float) -> str:
    if math.isinf(seconds):
        return "off"
    seconds = max(seconds, 0.0)
    if 0 < seconds < 0.0995:
        return f"{seconds * 1000:.2g}ms"
    if seconds < 9.95:
        return f"{round(seconds, 1):g}s"
    minutes, secs = divmod(round(seconds), 60)
    if minutes == 0:
        return f"{secs}s"
    return f"{minutes}m{secs:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def step_duration(seconds: float) -> str:
    """Words it finely enough to tell two steps apart."""
    if seconds >= 99.5:
        return duration(seconds)
    return f"{seconds:.3g}s" if seconds >= 0.9995 else f"{seconds * 1000:.3g}ms"


def size(count: float) -> str:
    for unit in ("B", "KB", "MB"):
        if count < 999.5:
            return f"{count:.{2 if count < 10 else 3}g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def pack_ranks(ranks: Iterable[int]) -> str:
    """[0, 1, 2, 5] becomes "0-2,5"."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def unpack_ranks(packed: str, size: int) -> set[int]:
    """Returns the inverse of `pack_ranks`. Whatever is not a rank below `size` is left out."""
    ranks: set[int] = set()
    for run in packed.split(","):
        first, _, last = run.partition("-")
        if first.isdecimal() and (last or first).isdecimal() and len(run) < 20:
            ranks.update(range(int(first), min(int(last or first) + 1, size)))
    return ranks


def name_ranks(ranks: Iterable[int]) -> str:
    """ "rank 3" or "ranks 0-2,5", cut short where the list would fill a line."""
    unique = set(ranks)
    runs = pack_ranks(unique).split(",")
    listed = ",".join(runs) if len(runs) <= 8 else f"{','.join(runs[:8])},... ({len(unique)} in all)"
    return f"rank {listed}" if len(unique) == 1 else f"ranks {listed}"


def ranks_do(ranks: Iterable[int], singular: str, plural: str) -> str:
    """Returns a rank list with the verb form that fits it."""
    unique = set(ranks)
    return f"{name_ranks(unique)} {singular if len(unique) == 1 else plural}"


def printable(text: str) -> str:
    """Scrubs users' text and escapes its control characters, so that it cannot forge a line or drive a terminal."""
    text = scrub.text(text)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def shorten(text: str, limit: int) -> str:
    """Scrubs the text, and then cuts it to the limit."""
    text = scrub.text(text)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def say(message: str) -> None:
    """Writes one line on stderr, past Python's buffers and locks, which a hung thread may hold."""
    with debug.ignoring(OSError):
        os.write(2, f"hvdsafe: {printable(message)}\n".encode())
