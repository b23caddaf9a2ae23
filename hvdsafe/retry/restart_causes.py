"""Which failures `hvdsafe retry` starts the job again for."""

from __future__ import annotations

import re
import signal

from hvdsafe.model.causes import KILLED, TRAITS, Cause
from hvdsafe.model.xids import Remedy, remedy_for
from hvdsafe.report.build import Report
from hvdsafe.util import values

_CAUSES = [*(cause.value for cause in Cause if cause is not Cause.INTERRUPTED), KILLED]
_GROUPS = {"default": [cause.value for cause, traits in TRAITS.items() if traits.is_curable], "all": _CAUSES}
_POINTING_TO_HOSTS = [cause.value for cause, traits in TRAITS.items() if traits.points_to_host]
# Open MPI and shells add 128 to the signal's number, and MPICH does not.
_STATUSES_OF_A_KILL = (signal.SIGKILL, 128 + signal.SIGKILL, 128 + signal.SIGTERM)


def parse(text: str) -> frozenset[str]:
    """Returns the value of --on. Raises ValueError."""
    chosen: set[str] = set()
    for name in re.findall(r"[^\s,]+", values.word(text).replace("-", "_")) or [""]:
        if name not in (*_CAUSES, *_GROUPS):
            advice = values.suggestion(name, [*_CAUSES, *_GROUPS])
            raise ValueError(f"'{name}' is not a cause.{advice} Choose from: {', '.join([*_GROUPS, *_CAUSES])}.")
        chosen.update(_GROUPS.get(name, [name]))
    return frozenset(chosen | {KILLED} if Cause.CRASH.value in chosen else chosen)


def cause_of(report: Report | None, returncode: int) -> str:
    """Returns the cause, which is empty if nothing tells.

    `returncode` is negative if the signal hit the launcher itself, as to cancel the job.
    """
    if report is None or report.get("action") != "abort":
        # The monitors leave no report if they are killed too, or take the signal for an order to end.
        return KILLED if returncode in _STATUSES_OF_A_KILL else ""
    # Older kernels do not tell a monitor its rank's status, and then the launcher's must do.
    statuses = {entry.get("status") for entry in report["ranks"] if entry["rank"] in report["culprits"]}
    was_killed = -signal.SIGKILL in statuses or (
        statuses == {None} and returncode in (signal.SIGKILL, -signal.SIGKILL, 128 + signal.SIGKILL)
    )
    return KILLED if report["cause"] == Cause.CRASH.value and was_killed else str(report["cause"])


def points_to_hosts(report: Report) -> bool:
    """Returns whether the fault lies with the culprits' hosts, as far as one report can show that."""
    gpus = [entry.get("gpu") or {} for entry in report["ranks"] if entry["rank"] in report["culprits"]]
    is_broken = any(gpu.get("lost") for gpu in gpus)
    needs_repair = any(remedy_for(xid) >= Remedy.RESET for gpu in gpus for xid, _ in gpu.get("xids", ()))
    return is_broken or needs_repair or report["cause"] in _POINTING_TO_HOSTS
