"""What a monitor has been told of its job. The main loop replaces it as a whole, and all parts only read it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable

from hvdsafe.events.delivery import Receivers
from hvdsafe.jobdir.store import JobFolder
from hvdsafe.link import topology
from hvdsafe.model.messages import Configure
from hvdsafe.model.state import Limits
from hvdsafe.options import Options
from hvdsafe.util import codec

# Looks at the rank are most of a monitor's CPU time. A hard deadline that is shorter than this may go unseen.
_LONGEST_TICK = 1.5


@dataclass(frozen=True)
class Assignment:
    rank: int
    size: int
    folder_name: str
    settings: Configure
    is_linked: bool = False  # the monitors have met, and the folder is named after the job

    @property
    def options(self) -> Options:
        return self.settings.options

    @property
    def speaks_for_the_job(self) -> bool:
        """Until the monitors have met, each of them leads, and only that of rank 0 warns and answers."""
        return self.is_linked or self.rank == 0

    @property
    def receivers(self) -> Receivers:
        return Receivers.of(self.options, self.settings.directory, self.settings.python_path)

    @property
    def folder(self) -> JobFolder:
        return JobFolder(Path(self.options.dir), self.folder_name)

    @property
    def about(self) -> dict[str, Any]:
        """As it stands in a report."""
        job = {"job": self.folder_name} if self.is_linked else {}
        return {"size": self.size, **codec.encode(self.settings.about), **job}

    @property
    def tick(self) -> float:
        return max(0.05, min(self.options.shortest_limit / 10, _LONGEST_TICK))

    @property
    def heartbeat(self) -> float:
        return topology.heartbeat_interval(min(self.options.timeout.seconds, self.options.exit_timeout), self.size)

    @property
    def news_period(self) -> float:
        """A short warn_after needs fresher states than the heartbeat gives, where the leader can take them."""
        return min(self.heartbeat, max(self.options.warn_after / 8, self.size / 500))

    @property
    def limits(self) -> Limits:
        silence = 3 * (self.heartbeat + min(self.tick, 0.5)) + 1.5
        options = self.options
        return Limits(options.timeout.seconds, options.busy_timeout, options.exit_timeout, silence, options.warn_after)

    @property
    def unlinked_period(self) -> float:
        """How often a monitor that has not met the others shows itself in the job's folder."""
        return min(self.options.startup_timeout / 4, min(self.options.warn_after / 2, 10.0) + self.size / 100)


CurrentAssignment = Callable[[], Assignment]
