"""torchrun, which `accelerate launch` also uses."""

from __future__ import annotations

import json
import os
from pathlib import Path

from hvdsafe.jobdir import store
from hvdsafe.launchers.description import FailureNote, Launcher, Parent, ancestors, values_of
from hvdsafe.util import debug

_RUN_ID = "TORCHELASTIC_RUN_ID"
_ERROR_FILE = "TORCHELASTIC_ERROR_FILE"


def is_in_use() -> bool:
    return _RUN_ID in os.environ


def _launch_identity() -> str | None:
    if not is_in_use():
        return None
    # The variables may be the same for each launch. On a single host, torchrun's temporary folder tells them apart.
    is_one_host = os.environ.get("GROUP_WORLD_SIZE") == "1"
    own_folder = Path(os.environ.get(_ERROR_FILE, "")).parent.parent if is_one_host else ""
    return f"{values_of('MASTER_ADDR', 'MASTER_PORT', _RUN_ID, 'TORCHELASTIC_RESTART_COUNT')} {own_folder}"


def _as_parent() -> Parent | None:
    # torchrun itself lacks the variable that it gives to its workers, and a script in between has it.
    variables = next(ancestors(os.getpid(), "environ"), {}).get("environ") if is_in_use() else None
    if variables is None or _RUN_ID in variables:
        return None
    # An old torchrun gives its workers no group, and signals each by itself.
    return Parent(signals_group=os.getpgrp() == os.getpid(), takes_signals=True)


def _local_ranks() -> range:
    if is_in_use():
        with debug.ignoring(KeyError, ValueError):
            first = int(os.environ["RANK"]) - int(os.environ["LOCAL_RANK"])
            return range(first, first + int(os.environ["LOCAL_WORLD_SIZE"]))
    return range(0)


def _note_failure(failure: FailureNote) -> None:
    """Writes the file from which torchrun takes its summary. What the program has recorded there itself stays."""
    path = os.environ.get(_ERROR_FILE)
    if path and not Path(path).exists():
        text = failure.summary
        details = {"py_callstack": text, "timestamp": str(int(failure.failed_on))}
        store.write_atomically(Path(path), json.dumps({"message": {"message": text, "extraInfo": details}}))


LAUNCHER = Launcher(
    rank_and_size=("RANK", "WORLD_SIZE"),
    is_only_source=is_in_use,  # where srun or mpirun starts torchrun, they count hosts
    launch_identity=_launch_identity,
    as_parent=_as_parent,
    commands={
        **dict.fromkeys(("torchrun", "torch.distributed.run", "torch.distributed.launch"), "torchrun ... -m"),
        "accelerate": "accelerate launch ... -m",
    },
    summarized_ranks=_local_ranks,
    note_failure=_note_failure,
)
