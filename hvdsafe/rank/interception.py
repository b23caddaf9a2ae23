"""Decides what the program's own `hvd.init()` or `init_process_group()` means for hvdsafe."""

from __future__ import annotations

import functools
from typing import Any

from hvdsafe.adapters import late_hooks
from hvdsafe.adapters.horovod import horovod_backend
from hvdsafe.adapters.torch import torch_distributed
from hvdsafe.launchers import launcher
from hvdsafe.rank.session import session

_is_run_by_command = _trusts_all_ranks = False


def note_run_by_command() -> None:
    """Under `hvdsafe run`, only the processes that the launcher has started have hvdsafe."""
    global _is_run_by_command
    _is_run_by_command = True


def trust_all_ranks() -> None:
    """Expects all ranks to have hvdsafe, as they do where the program starts them in a way that passes it on."""
    global _trusts_all_ranks
    _trusts_all_ranks = True


def _on_init_process_group(backend: torch_distributed.TorchBackend) -> bool:
    """Returns whether it has started the backend."""
    if session.is_up and session.backend_name != backend.name:
        return False
    if session.is_helper_of_a_rank() and not _is_run_by_command:
        return False  # such as one that saves checkpoints, and idles in between
    if not torch_distributed.is_initialized():
        session.shut_down()  # the last group may have been aborted, which no hook sees
    is_counted = _is_run_by_command and not _trusts_all_ranks
    problem = backend.problem(launched=launcher.rank_and_size()[1] if is_counted else None)
    if problem:
        _step_aside(problem)
        return False
    # Monitors that no launcher has numbered cannot see each other, and would take a rank at work for a missing one.
    is_numbered = launcher.rank_and_size()[1] > 1 and not _trusts_all_ranks
    backend.may_lack_ranks = _trusts_all_ranks
    session.start(backend, watches_init=is_numbered or session.is_monitored())
    return True


def _on_spawn(*_: Any, **__: Any) -> None:
    if session.backend_name is None:
        _step_aside("It starts its workers itself. Launch it with `hvdsafe run`, or call hvdsafe.init() in each.")


def _step_aside(problem: str) -> None:
    # A process that never gets through init would be ended for that.
    if session.is_monitored():
        launcher.warn_once(f"this process is not protected. {problem}")
        session.stop_protection()


@functools.lru_cache(maxsize=None)
def install() -> None:
    horovod_backend.intercept_init(session.start)
    torch_distributed.intercept_init(_on_init_process_group)
    late_hooks.install([late_hooks.Place("torch.multiprocessing.spawn", "ProcessContext", "__init__", _on_spawn)])
