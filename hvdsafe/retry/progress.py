"""Whether an attempt has got further than all before it. A report's step cannot tell: it counts from the start."""

from __future__ import annotations

import re
from typing import Tuple

from hvdsafe.report.build import Report
from hvdsafe.retry import protocol

Position = Tuple[int, ...]

_COUNTERS = ("epoch", "subepoch", "step", "iter", "iteration", "update", "batch")  # the most significant first
_COUNTER_NOTE = re.compile(
    rf"(?:^|, )(global_?|total_|train_|num_|n_)?({'|'.join(_COUNTERS)})s?(?:_idx|_index|_id|_no|_num)?"
    r"=(?:tf\.Tensor\(|tensor\()?(\d{1,18})(?:\.0)?(?=$|[,)/])",
    re.IGNORECASE,
)


def position(notes: str) -> Position:
    """Returns the counters among the notes of `hvdsafe.step`, in an order in which a later position is greater."""
    found = _COUNTER_NOTE.findall(notes)
    found.sort(key=lambda note: (_COUNTERS.index(note[1].lower()), not note[0]))  # global_step goes before step
    return tuple(int(number) for _, _, number in found)


def furthest_notes(report: Report | None) -> str:
    return max((str(entry.get("notes", "")) for entry in (report or {}).get("ranks", ())), key=position, default="")


class Files:
    """What the ranks of one attempt have told of their files, which must be added in the order of the log."""

    def __init__(self) -> None:
        self.saved: list[str] = []
        self.loaded: set[tuple[str, str]] = set()
        self._written: set[str] = set()

    def add(self, act: str, series: str, version: str = "") -> None:
        if act == protocol.LOADED:
            if series not in self._written:  # or else it may be this attempt's own work
                self.loaded.add((series, version))
            return
        self._written.add(series)
        if act == protocol.SAVED and series not in self.saved and len(self.saved) < protocol.MAX_SERIES:
            self.saved.append(series)


class Progress:
    def __init__(self) -> None:
        self._furthest: Position | None = None
        self._unused_saves: list[str] = []  # the series that were saved since the job last resumed from a new file
        self._started_from: set[tuple[str, str]] = set()

    @property
    def awaited_series(self) -> list[str]:
        """Those whose loading the ranks are to tell."""
        loaded = sorted({series for series, _ in self._started_from})
        return list(dict.fromkeys([*self._unused_saves, *loaded]))[: protocol.MAX_SERIES]

    def add_attempt(self, notes: str, files: Files) -> str:
        """Returns the evidence that it got further, or nothing."""
        reached = position(notes)
        has_later_notes = self._furthest is not None and reached > self._furthest
        has_resumed = any(series in self._unused_saves for series, _ in files.loaded - self._started_from)
        self._furthest = max(reached, self._furthest or ())
        self._started_from |= files.loaded
        self._unused_saves = list(dict.fromkeys([*files.saved, *(() if has_resumed else self._unused_saves)]))
        if has_resumed:
            return "it resumed from a newer checkpoint"
        return "its notes show a later step" if has_later_notes else ""
