"""Which ranks end before or after the others.

Open MPI 5's mpirun can crash or hang if a rank in MPI_Finalize ends at the same moment as one outside it.
An old torchrun takes its root cause from the ranks that have ended when it first sees a failure.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from hvdsafe.diagnosis import stacks
from hvdsafe.diagnosis.roles import Job
from hvdsafe.model.evidence import Evidence
from hvdsafe.model.state import Phase


def hung_in_teardown(job: Job, evidence: Mapping[int, Evidence]) -> set[int]:
    """The last phase holds both destructors and MPI_Finalize, and only a native stack tells them apart."""
    traced = [rank for rank in _in_last_phase(job) if rank in evidence and evidence[rank].native]
    return {rank for rank in traced if not stacks.finalizes_mpi(evidence[rank])}


def last_ranks(job: Job, in_teardown: Collection[int] = ()) -> list[int]:
    """If all are in MPI_Finalize, none may wait: they would exit by themselves, with another status."""
    finalizing = [rank for rank in _in_last_phase(job) if rank not in in_teardown]
    return finalizing if len(finalizing) < len(job.present) else []


def root_causes(job: Job, culprits: Collection[int]) -> list[int]:
    """A culprit that exits with status 0 is no failure to its launcher."""
    ending = [state for state in job.states if state.dead or state.phase is Phase.FINALIZING]
    succeeded = {state.rank for state in ending if not state.failed and not state.process.status}
    return [rank for rank in culprits if rank not in succeeded]


def _in_last_phase(job: Job) -> list[int]:
    return [state.rank for state in job.present if state.phase is Phase.FINALIZING]
