"""The smallest training on each backend."""

from __future__ import annotations

import abc
import datetime
import functools
import importlib
import os
from pathlib import Path
from typing import Any, Callable, NamedTuple

import hvdsafe
from hvdsafe.adapters.horovod import horovod_backend
from hvdsafe.launchers import launcher

Step = Callable[[], object]


class Setting(NamedTuple):
    framework: str | None = None  # Horovod's
    group_timeout: float = 1800.0  # PyTorch's


class Trainer(abc.ABC):
    """Creating it does the slow imports."""

    def __init__(self, setting: Setting) -> None:  # noqa: B027 - plain MPI imports nothing
        pass

    def protect_early(self, options: dict[str, Any]) -> None:  # noqa: B027 - mpirun ends an unprotected rank itself
        """Before anything can hang."""

    @abc.abstractmethod
    def start(self, options: dict[str, Any] | None) -> Step:
        """Without `options`, it runs without hvdsafe."""


class _Horovod(Trainer):
    def __init__(self, setting: Setting) -> None:
        self._hvd = (
            importlib.import_module(f"horovod.{setting.framework}") if setting.framework else horovod_backend.find()
        )

    def start(self, options: dict[str, Any] | None) -> Step:
        hvd = self._hvd
        if options is None:
            hvd.init()
        else:
            hvdsafe.init(backend="horovod", **options)
        return allreduce_step(hvd)


def allreduce_step(hvd: Any) -> Step:
    framework = importlib.import_module(hvd.__name__.split(".")[1])
    if framework.__name__ == "torch" or framework.executing_eagerly():
        return lambda: hvd.allreduce(framework.ones(4))
    # TensorFlow 1. It is fed, because the allreduce of a constant can be folded away.
    gradients = framework.compat.v1.placeholder(framework.float32)
    average, session = hvd.allreduce(gradients), framework.compat.v1.Session()
    return lambda: session.run(average, {gradients: 1.0})


class _Mpi(Trainer):
    def start(self, options: dict[str, Any] | None) -> Step:
        hvdsafe.init(backend="mpi", **options or {})
        return functools.partial(hvdsafe.barrier, "gradients")


class _Torch(Trainer):
    def __init__(self, setting: Setting) -> None:
        self._torch = importlib.import_module("torch")
        self._timeout = datetime.timedelta(seconds=setting.group_timeout)

    def protect_early(self, options: dict[str, Any]) -> None:
        hvdsafe.protect(**options)  # torchrun ends no rank on another host

    def start(self, options: dict[str, Any] | None) -> Step:
        torch, (rank, size) = self._torch, launcher.rank_and_size()
        settings: dict[str, Any] = {"rank": rank, "world_size": size, "timeout": self._timeout}
        if options is not None:
            hvdsafe.protect(**options)
            if "MASTER_ADDR" not in os.environ:  # as under srun or mpirun
                settings["init_method"] = Path(options.get("dir", "."), "store").absolute().as_uri()
        torch.distributed.init_process_group("gloo", **settings)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        return lambda: model(torch.ones(4)).backward()


TRAINERS: dict[str, type[Trainer]] = {"horovod": _Horovod, "mpi": _Mpi, "torch": _Torch}
