"""Kubernetes: the node's name, and the message that stays after a container has gone."""

from __future__ import annotations

from pathlib import Path

from hvdsafe.launchers.description import FailureNote, Launcher, lineage

_IN_EVERY_POD = "KUBERNETES_SERVICE_HOST"
_NODE_VARIABLES = ("NODE_NAME", "K8S_NODE_NAME", "KUBE_NODE_NAME", "MY_NODE_NAME")  # a pod has none unless it asks
_TERMINATION_LOG = Path("/dev/termination-log")
_LONGEST_MESSAGE = 4096  # bytes; Kubernetes would keep only the end of a longer one


def _node_name(pid: int) -> str:
    # From the top down, since ssh drops the pod's variables, and a launcher may pass on those of another pod.
    for process in reversed(lineage(pid)):
        variables = process["environ"] or {}
        if _IN_EVERY_POD in variables:
            return next(filter(None, map(variables.get, _NODE_VARIABLES)), "")
    return ""


def _note_failure(failure: FailureNote) -> None:
    """Writes the headline to the termination log. What the program has written there itself stays."""
    if _TERMINATION_LOG.is_file() and _TERMINATION_LOG.read_bytes()[:7] in (b"", b"hvdsafe"):
        _TERMINATION_LOG.write_bytes(failure.headline.encode(errors="backslashreplace")[:_LONGEST_MESSAGE])


LAUNCHER = Launcher(host_name=_node_name, note_failure=_note_failure)
