"""Gives torchrun the reason for a rank's end, so that its summary names the culprit and points to the report."""

from __future__ import annotations

import json
import time
from pathlib import Path

from hvdsafe import launcher
from hvdsafe.jobdir import store
from hvdsafe.model.messages import WrapUp
from hvdsafe.model.state import RankState
from hvdsafe.util.text import printable


def write(order: WrapUp, state: RankState) -> None:
    """Raises OSError. What the program has recorded there itself stays."""
    path = launcher.error_file()
    if path is None or Path(path).exists():
        return
    failed_on = time.time()
    if state.rank in order.culprits:
        # torchrun's root cause is the earliest failure, in whole seconds. The culprit's began when it left the others.
        failed_on -= state.seen_at - max(state.pace.synced_at, state.pace.phase_at) + 1
    report = f"Full report: {order.report}" if order.report else "The report is in the log above."
    text = printable(f"hvdsafe ended the job. {order.summary} {report}")
    details = {"py_callstack": text, "timestamp": str(int(failed_on))}
    store.write_atomically(Path(path), json.dumps({"message": {"message": text, "extraInfo": details}}))
