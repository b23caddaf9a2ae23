"""Which ranks end before the others.

A launcher may take its root cause from the ranks that have ended when it first sees a failure.
"""

from __future__ import annotations

from collections.abc import Collection

from hvdsafe.diagnosis.roles import Job
from hvdsafe.model.state import Phase


def root_causes(job: Job, culprits: Collection[int]) -> list[int]:
    # A culprit that exits with status 0 is no failure to its launcher.
    ending = [state for state in job.states if state.dead or state.phase is Phase.FINALIZING]
    succeeded = {state.rank for state in ending if not state.failed and not state.process.status}
    return [rank for rank in culprits if rank not in succeeded]
