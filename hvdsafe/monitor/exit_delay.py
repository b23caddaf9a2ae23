"""How long a monitor stays after its rank's death. For that long, the supervisor does not tell the launcher."""

from __future__ import annotations

import os
import select

from hvdsafe.diagnosis.certain import died_violently
from hvdsafe.model.state import NEVER, Phase, RankState
from hvdsafe.util import debug

# Seconds to outlive a rank, so that the leader can collect evidence.
_AFTER_CRASH = 10.0
_AFTER_VANISHING = 3.0
_LONGEST = 60.0
_MARGIN = 3.0  # for the leader's next order
_FOR_THE_ROOT_CAUSE = 5.0  # a culprit in a wedged driver may never end


class ExitDelay:
    def __init__(self, hold_pipe: int | None) -> None:
        self.is_released = False  # the leader has said that nobody will ask
        self._hold_pipe = hold_pipe
        self._needed_until = NEVER

    def extend(self, until: float) -> None:
        """Stays at least until then, even if the rank dies meanwhile."""
        self._needed_until = max(self._needed_until, until + _MARGIN)

    def is_over(self, state: RankState, is_judging: bool) -> bool:
        has_finished = state.phase is Phase.FINALIZING and not state.failed
        if state.seen_at < self._needed_until and not self.is_released and not has_finished:
            return False
        if state.phase is Phase.FINALIZING:
            seconds = 1.0 if state.failed or (state.process.status or 0) < 0 else 0.0
        else:
            seconds = _AFTER_CRASH if died_violently(state) else _AFTER_VANISHING
        waited = state.seen_at - state.process.died_at
        return waited > _LONGEST or (not is_judging and (self.is_released or waited >= seconds))

    def hold_supervisor(self) -> None:
        if self._hold_pipe is not None:
            with debug.ignoring(OSError):
                os.write(self._hold_pipe, b".")

    def await_end_of_supervisor(self) -> None:
        """Waits for the launcher to end the supervisor, which it does once it has seen another rank fail."""
        if self._hold_pipe is not None:
            poller = select.poll()
            poller.register(self._hold_pipe, select.POLLERR)  # nobody reads the pipe any more
            poller.poll(_FOR_THE_ROOT_CAUSE * 1000)

    def release_supervisor(self) -> None:
        hold_pipe, self._hold_pipe = self._hold_pipe, None
        if hold_pipe is not None:
            os.close(hold_pipe)
