"""The monitor's files while the job runs. They have a thread of their own, because a file system can hang."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Callable, NamedTuple

from hvdsafe.diagnosis.learning import Timings
from hvdsafe.errors import FileError, ForeignFileError
from hvdsafe.events.delivery import Receivers
from hvdsafe.jobdir import registry, requests, snapshots, timings
from hvdsafe.jobdir.requests import Request
from hvdsafe.jobdir.store import JobFolder
from hvdsafe.link import topology
from hvdsafe.model.evidence import Evidence, PythonThread
from hvdsafe.model.state import NEVER, Phase, RankState
from hvdsafe.monitor.assignment import Assignment
from hvdsafe.retry import briefing
from hvdsafe.util import debug
from hvdsafe.util.text import say

# In a larger job only the hubs write, so that the ranks do not flood a shared file system.
_EVERY_RANK_WRITES = 64
_SNAPSHOT_PERIOD = 60.0


class View(NamedTuple):
    """What the monitor knows at the moment."""

    assignment: Assignment
    state: RankState
    others: Mapping[int, RankState]
    leads: bool


class FolderKeeper:
    def __init__(
        self,
        view: Callable[[], View],
        take_stacks: Callable[[], tuple[PythonThread, ...]],
        learned: Timings,
        on_request: Callable[[], None],
    ) -> None:
        self._view, self._take_stacks, self._learned, self._on_request = view, take_stacks, learned, on_request
        self._requests: list[Request] = []
        self._wake = threading.Event()
        self._lock = threading.Lock()
        self._written: tuple[JobFolder, Path] | None = None
        self._written_at = NEVER
        self._wrote_stall = self._is_closed = False
        self._loaded: str | None = None
        self._may_save_timings = False
        self._briefed: tuple[str, Receivers] | None = None

    def run(self) -> None:
        self._written_at = self._view().state.seen_at
        view = self._view()
        if view.assignment.rank == 0:  # an earlier launch may have had the same folder, and an order to end
            requests.clear(view.assignment.folder.path)
        while True:
            tick = view.assignment.tick
            pause = max(tick if view.leads else 2 * tick, 0.5)  # the leader looks for requests
            self._wake.wait(min(pause, view.assignment.unlinked_period))
            self._wake.clear()
            with self._lock:
                if self._is_closed:
                    return
                view = self._view()
                with debug.ignoring(OSError):  # a folder that is full or read-only changes nothing
                    self._load_timings(view.assignment)
                with debug.ignoring(OSError):
                    self._brief_retry(view.assignment)
                with debug.ignoring(OSError):
                    self._keep_snapshot(view)
                    if view.leads and view.assignment.speaks_for_the_job:
                        self._requests = requests.pending(view.assignment.folder.path)
                if self._requests:
                    self._on_request()

    def wake(self) -> None:
        self._wake.set()

    def pending_requests(self) -> list[Request]:
        return self._requests

    def _brief_retry(self, assignment: Assignment) -> None:
        given = (assignment.settings.about.name, assignment.receivers)
        if assignment.rank == 0 and given != self._briefed:
            self._briefed = given
            briefing.write(briefing.Briefing(*given))

    def _keep_snapshot(self, view: View) -> None:
        assignment, state = view.assignment, view.state
        patience = min(assignment.options.warn_after, state.limit.allowance / 2)
        is_stalled = state.seen_at - state.stalled_since >= patience
        age = state.seen_at - self._written_at
        if assignment.is_linked:
            has_moved = self._written is None or self._written[0].path != assignment.folder.path
            period = min(patience, _SNAPSHOT_PERIOD) if is_stalled else _SNAPSHOT_PERIOD
            is_due = has_moved or is_stalled != self._wrote_stall or age >= period
        else:
            is_first = self._written is None and state.phase is Phase.RUNNING
            # Rank 0's first warning has only this file to go by, so the stacks of a blocked rank must be there by then.
            blocked_at = state.active_at + patience / 2
            is_stalled |= blocked_at <= state.seen_at
            is_due = is_first or self._written_at < blocked_at <= state.seen_at or age >= assignment.unlinked_period
        if is_due and not state.dead:
            self._written_at, self._wrote_stall = state.seen_at, is_stalled
            stacks = None
            if is_stalled:
                stacks = Evidence(python=() if state.phase is Phase.FINALIZING else self._take_stacks())
            self._save_timings(assignment)
            self._write_snapshot(view, stacks)

    def _write_snapshot(self, view: View, stacks: Evidence | None) -> None:
        assignment, folder = view.assignment, view.assignment.folder
        rank, size = assignment.rank, assignment.size
        if self._written is not None and self._written[0].path != folder.path:
            self._remove_snapshot()
        is_first = self._written is None
        self._written = (folder, snapshots.path_of(folder.path, rank))
        if assignment.is_linked and size > _EVERY_RANK_WRITES and not topology.is_hub(rank, size):
            return
        folder.create()
        hub, standby = topology.hubs_of(rank, size)
        members = range(hub + 1, standby + 1) if rank == hub else ()
        others = [view.others[member] for member in members if member in view.others]
        snapshots.write(self._written[1], view.state, others, stacks, assignment.about)
        if is_first and assignment.is_linked and rank == 0:
            registry.register(folder.path, assignment.about)

    def _remove_snapshot(self) -> None:
        if self._written is not None:
            (folder, path), self._written = self._written, None
            with debug.ignoring(OSError):
                path.unlink()
            folder.remove_if_empty()

    def _load_timings(self, assignment: Assignment) -> None:
        file = assignment.settings.timings_file
        if file is None or file == self._loaded:
            return
        self._loaded, self._may_save_timings = file, True
        try:
            self._learned.adopt(timings.load(Path(file)))
        except FileError as error:
            self._may_save_timings = not isinstance(error, ForeignFileError)
            if assignment.rank == 0:
                outcome = "learning them anew" if self._may_save_timings else "leaving it alone and keeping none"
                say(f"warning: cannot use the file of learned timings, so {outcome}. {error}")

    def _save_timings(self, assignment: Assignment) -> None:
        file = assignment.settings.timings_file
        if file and file == self._loaded and self._may_save_timings and assignment.rank == 0 and self._learned.known:
            with debug.ignoring(OSError, FileError):
                timings.save(Path(file), self._learned)

    def close(self, keeps_stall: bool) -> None:
        """Removes the files.

        With `keeps_stall`, a snapshot stays if the rank has made no progress since it showed a stall.
        """
        with self._lock:
            self._is_closed = True
            assignment, state = self._view()[:2]
            if assignment.rank == 0:
                registry.unregister(assignment.folder.path)
                requests.clear(assignment.folder.path)
            self._save_timings(assignment)
            if not (keeps_stall and self._wrote_stall and self._written_at > state.pace.progress_at):
                self._remove_snapshot()
