"""init, protect, shutdown and abort."""

from __future__ import annotations

import importlib.util
import os
import sys
import textwrap
from typing import Any, NoReturn

from hvdsafe import options as option_table
from hvdsafe.adapters.horovod import horovod_backend
from hvdsafe.adapters.mpi.mpi_backend import MpiBackend
from hvdsafe.adapters.torch import torch_distributed
from hvdsafe.errors import OptionError, UsageError
from hvdsafe.launchers import horovodrun, launcher, torchrun
from hvdsafe.rank import interception
from hvdsafe.rank.session import session
from hvdsafe.retry import resumption
from hvdsafe.util import values
from hvdsafe.util.spawn import OWNER_VARIABLE


def init(
    comm: Any = None, process_sets: Any = None, *, backend: str | None = None, config: object = None, **options: object
) -> None:
    """Starts protection, then the backend. A second call only changes the options given.

    Args:
        comm: As for `hvd.init`: an mpi4py communicator or a list of ranks.
        process_sets: As for `hvd.init`.
        backend: "horovod", "torch" for torch.distributed, or "mpi" for an mpi4py program. By default it is the last
            one, or "torch" after `init_process_group`, or else "horovod".
        config: A mapping or a RETURNN Config with `hvdsafe_*` entries.
        options: Those below, shown with their defaults. Variables such as HVDSAFE_TIMEOUT override them.

    Options:
    """
    try:
        start = _BACKENDS[values.choice(backend or _likely_backend(), tuple(_BACKENDS))]
    except ValueError as error:
        raise OptionError(f"Bad value {backend!r} for backend: {error}") from None
    start(comm, process_sets, config, options)


init.__doc__ = (init.__doc__ or "").rstrip() + "\n" + textwrap.indent(option_table.overview(), " " * 8)


def _likely_backend() -> str:
    if session.backend_name not in (None, "torch"):
        return str(session.backend_name)
    # Some libraries import Horovod wherever it is installed, and some Horovod programs also have a process group.
    is_for_torch = torch_distributed.is_initialized() and not horovod_backend.loaded_frameworks()
    return "torch" if is_for_torch or torchrun.is_in_use() else "horovod"


def _init_horovod(comm: Any, process_sets: Any, config: object, options: dict[str, object]) -> None:
    horovod_backend.version()
    protect(config=config, **options)
    horovod_backend.init(comm, process_sets)


def _init_mpi(comm: Any, process_sets: Any, config: object, options: dict[str, object]) -> None:
    if process_sets:
        raise UsageError('process_sets are Horovod\'s. With backend="mpi", pass a communicator as comm.')
    resumption.follow_under_retry(session.check_options(config, options).enabled)
    session.take_options(config, options)
    session.start(MpiBackend(comm))


def _init_torch(comm: Any, process_sets: Any, config: object, options: dict[str, object]) -> None:
    if comm is not None or process_sets:
        raise UsageError("With torch.distributed, init takes no comm or process_sets. It protects all ranks.")
    if not torch_distributed.is_initialized():
        raise UsageError(
            "Call hvdsafe.init() after torch.distributed.init_process_group(), or hvdsafe.protect() before it. "
            'For a Horovod program, pass backend="horovod".'
        )
    if not torch_distributed.has_store():
        raise UsageError(f'{torch_distributed.NO_STORE} Or pass backend="mpi" here.')
    protect(config=config, **options)
    session.start(torch_distributed.TorchBackend())


_BACKENDS = {"horovod": _init_horovod, "mpi": _init_mpi, "torch": _init_torch}


def protect(*, config: object = None, **options: object) -> None:
    """Protects this process from now on, and makes a later `hvd.init()` or `init_process_group()` call `init`.

    In a RETURNN config, this one call is enough: its `hvdsafe_*` entries are read when RETURNN makes that call.
    """
    is_enabled = session.check_options(config, options).enabled
    if is_enabled and horovodrun.is_elastic():
        raise UsageError(
            "hvdsafe does not support elastic Horovod, where a failed rank is replaced and the job goes on. "
            "Launch with a fixed number of ranks, or set HVDSAFE_ENABLED=false."
        )
    if not _is_installed("horovod") and not _is_installed("torch"):
        raise UsageError("Horovod cannot be imported, and neither can PyTorch. Install one in this environment.")
    resumption.follow_under_retry(is_enabled)
    interception.install()
    session.take_options(config, options)
    # A config is also read by loader processes and by tools that never call hvd.init(). Those may idle for hours.
    if launcher.rank_and_size()[1] > 1 and OWNER_VARIABLE not in os.environ:
        session.protect()


def _is_installed(package: str) -> bool:
    return package in sys.modules or importlib.util.find_spec(package) is not None


def protect_at_once() -> bool:
    """Protects this process for `hvdsafe run`, which knows that this process is the rank.

    Returns whether it is protected.
    """
    interception.note_run_by_command()
    if horovodrun.is_elastic():
        if session.check_options(None, {}).enabled:
            launcher.warn_once("elastic Horovod is not supported, so this job runs unprotected.")
        return False
    protect()
    session.protect()
    return session.is_monitored()


def protect_from_init() -> None:
    """Protects a rank that the program has started itself, from its `init_process_group` on."""
    resumption.follow_under_retry(is_enabled=True)
    interception.install()
    interception.trust_all_ranks()


def shutdown() -> None:
    """Calls `hvd.shutdown()` under the monitor's limits. MPI and process groups stay up. It also runs at exit."""
    session.shut_down()


def abort(reason: str) -> NoReturn:
    """Ends the whole job on purpose, with a report that quotes `reason`."""
    session.abort(str(reason))
