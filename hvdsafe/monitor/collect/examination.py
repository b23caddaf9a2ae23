"""Touches a rank whose deadline has passed, to tell whether the native code that uses its CPU computes or waits."""

from __future__ import annotations

import time
from typing import Callable

from hvdsafe.diagnosis.known_waits import has_gpu_trouble
from hvdsafe.model.messages import Ping
from hvdsafe.model.samples import Examination
from hvdsafe.model.state import Phase
from hvdsafe.monitor.collect.collectors import Sources
from hvdsafe.monitor.watch.watcher import PROBE_SECONDS
from hvdsafe.util import debug

_LONGEST = 30.0


def examine(sources: Sources, is_blocked: Callable[[Examination], bool]) -> Examination:
    """Stops as soon as the answer is known: a computation is paused only once, and a hung GPU needs no stacks."""
    watcher, found = sources.watcher, Examination()
    # A healthy GPU may have seconds of work queued, and a healthy thread may be caught in a short wait.
    seconds = min(sources.options.timeout.seconds / 20, watcher.state.groups.wait_limit / 20, _LONGEST)
    if watcher.state.phase is not Phase.FINALIZING and sources.control.ask_within(1.0, Ping(), Ping):
        found = Examination(contexts=watcher.probe_gpus(max(seconds, PROBE_SECONDS)))
    if has_gpu_trouble(found) or not sources.options.native_stacks:
        return found
    with debug.ignoring(OSError, ValueError):  # ptrace is forbidden, or there is no room for another process
        found = found._replace(stacks=(sources.stacks.trace(),))
        if is_blocked(found):
            time.sleep(seconds)
            found = found._replace(stacks=(*found.stacks, sources.stacks.trace()))
    return found
