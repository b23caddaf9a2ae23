"""Under `hvdsafe retry`, tells it what this rank saves and loads, by which it knows a job that resumes."""

from __future__ import annotations

import functools
import os
import select

from hvdsafe.adapters import checkpoints
from hvdsafe.launchers import launcher
from hvdsafe.model import saves
from hvdsafe.record import layout
from hvdsafe.record.writer import recorder
from hvdsafe.retry import protocol


def follow_under_retry(is_enabled: bool) -> None:
    if not os.environ.get(protocol.TOKEN_VARIABLE):
        return
    for name, carrier in protocol.CARRIERS.items():
        os.environ.setdefault(name, os.environ.get(carrier, ""))
    if is_enabled:
        _follow_once()


@functools.lru_cache(maxsize=None)
def _follow_once() -> None:
    checkpoints.follow(_FileReporter(set(os.environ.get(protocol.SAVED_VARIABLE, "").split(","))))


class _FileReporter(checkpoints.Listener):
    def __init__(self, saved_before: set[str]) -> None:
        self._saved_before = saved_before
        self._pid = os.getpid()
        self._told: set[str] = set()
        self._optimizer_steps = 0
        self._was_under_way = False

    def on_write(self, path: str) -> None:
        if os.getpid() == self._pid:
            path = os.path.abspath(path)
            if saves.may_hold_state(path):
                self._tell_of_write(protocol.series_of(path))

    def on_read(self, path: str) -> None:
        if self._was_under_way or os.getpid() != self._pid or not any(self._saved_before):
            return
        path = os.path.abspath(path)
        if saves.may_hold_state(path) and not self._is_under_way():
            whole_folder = os.path.join(os.path.dirname(path), checkpoints.ALL_FILES)
            for series in {protocol.series_of(path), protocol.series_of(whole_folder)} & self._saved_before:
                if os.path.isfile(path):
                    self._tell(protocol.LOADED, series, _version(path))

    def on_tensorflow_save(self) -> None:
        self._tell_of_write(protocol.TENSORFLOW)

    def on_tensorflow_restore(self, prefix: str) -> None:
        if not self._is_under_way():
            self._tell(protocol.LOADED, protocol.TENSORFLOW, _version(prefix + ".index"))

    def on_optimizer_step(self) -> None:
        self._optimizer_steps += 1

    def _tell_of_write(self, series: str) -> None:
        if self._is_under_way():
            self._tell(protocol.SAVED, series)
        elif series in self._saved_before:
            self._tell(protocol.PREPARED, series)

    def _is_under_way(self) -> bool:
        self._was_under_way = self._was_under_way or self._steps() > protocol.FIRST_STEPS
        return self._was_under_way

    def _steps(self) -> int:
        counted = recorder.header[layout.STEPS] or self._optimizer_steps or recorder.header[layout.BACKWARD_PASSES]
        if counted:
            return counted
        is_alone = launcher.rank_and_size()[1] == 1  # then a compiled step has no reduction
        counters = (layout.REDUCTIONS, layout.LOCAL_CALLS) if is_alone else (layout.REDUCTIONS,)
        return sum(map(recorder.total, counters))

    def _tell(self, *words: str) -> None:
        line = protocol.line(" ".join(words))
        if not line or line in self._told or len(self._told) >= protocol.MAX_SERIES:
            return
        if select.select([], [2], [], 0)[1]:  # training must not wait for the log's reader
            self._told.add(line)
            os.write(2, line.encode())


def _version(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:  # in cloud storage, where the name must do
        return protocol.digest(path)
    return protocol.digest(f"{path} {status.st_mtime_ns} {status.st_size}")
