"""Limits learned from how long each kind of activity has been quiet: `timeout="auto"`."""

from __future__ import annotations

import re
from typing import NamedTuple

from hvdsafe.util.text import duration

FLOOR = 45.0  # no learned limit is shorter: network file systems alone can stall for half a minute
MARGIN = 10.0
ENOUGH_RUNS = 20
MAX_KINDS = 256


class Timing(NamedTuple):
    runs: int = 0
    longest: float = 0.0


def kind_of(section: str, name: str) -> str:
    """Numbers are left out, so that "epoch-1" and "epoch-2" are one kind."""
    return re.sub(r"\d+", "#", f"{section} > {name or 'Python'}" if section else name or "Python")


class Timings:
    def __init__(self, known: dict[str, Timing] | None = None) -> None:
        self.known = dict(known or {})

    def adopt(self, earlier: Timings) -> None:
        for kind, timing in earlier.known.items():
            self.add(kind, *timing)

    def add(self, kind: str, runs: int, quiet: float) -> None:
        """Call this only once the quiet time is over: a hang must teach nothing."""
        if kind in self.known or len(self.known) < MAX_KINDS:
            before = self.known.get(kind, Timing())
            self.known[kind] = Timing(before.runs + runs, max(before.longest, quiet))

    def limit(self, kind: str, fixed: float) -> tuple[float, str] | None:
        """Returns the learned limit and how it came about, or None where the fixed one holds."""
        runs, longest = self.known.get(kind, Timing())
        limit = max(FLOOR, MARGIN * longest)
        if runs < ENOUGH_RUNS or limit >= fixed:
            return None
        return limit, (
            f"learned limit is {duration(limit)}: {MARGIN:g} times the longest of {runs} runs of {kind}, "
            f"which took {duration(longest)}, and at least {duration(FLOOR)}"
        )
