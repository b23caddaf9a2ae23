"""The checks of `hvdsafe doctor`: `python -m hvdsafe.cli.checks NAME` prints findings as lines of JSON.

Each runs in a process of its own, because each can hang or crash.
"""

from __future__ import annotations

import ctypes
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Callable

import psutil

from hvdsafe import __version__
from hvdsafe.adapters import hooks, tested_versions
from hvdsafe.diagnosis.roles import Role
from hvdsafe.jobdir import requests
from hvdsafe.jobdir.requests import Kind
from hvdsafe.jobdir.store import JobFolder
from hvdsafe.launchers import horovodrun, launcher
from hvdsafe.monitor.watch.worker_counters import WorkerCounters
from hvdsafe.options import Options, resolve
from hvdsafe.util import linux, spawn
from hvdsafe.util.text import name_ranks

OK, NOTE, WARNING, PROBLEM = "ok", "note", "warning", "problem"
PREFIX = "finding "


def tell(check: str, level: str, finding: str, remedy: str = "") -> None:
    print(PREFIX + json.dumps({"check": check, "level": level, "finding": finding, "remedy": remedy}), flush=True)


def report_folder() -> None:
    folder = JobFolder(Path(Options(**resolve({})).dir).absolute(), f"doctor-{os.getpid()}")
    remedy = (
        "Set HVDSAFE_DIR to a writable folder that all hosts share. Until then, reports go to the temporary folder."
    )
    try:
        folder.create()
        free = shutil.disk_usage(folder.path).free >> 20
    except OSError as error:
        tell("folder", PROBLEM, f"cannot write to {folder.base}: {error.strerror}", remedy)
    else:
        tell(
            "folder",
            OK if free else PROBLEM,
            f"{folder.base} is writable, with {free} MiB free",
            "" if free else remedy,
        )
    finally:
        folder.remove_if_empty()


def ptrace() -> None:
    linux.allow_tracer(os.getpid())
    tracer = spawn.start(
        "hvdsafe.monitor.collect.native", str(os.getpid()), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    errors = tracer.communicate(timeout=20)[1].decode(errors="replace").strip().splitlines()
    if tracer.returncode == 0:
        tell("ptrace", OK, "native stacks can be read")
    else:
        remedy = (
            "Reports will have Python stacks only. Use --cap-add SYS_PTRACE, and kernel.yama.ptrace_scope of 0 or 1."
        )
        tell("ptrace", NOTE, f"native stacks cannot be read: {''.join(errors[-1:])}", remedy)


def sensors() -> None:
    with subprocess.Popen(["sleep", "10"]) as sleeper:
        counters, deadline = WorkerCounters(sleeper.pid, time.monotonic()), time.monotonic() + 5
        while psutil.Process(sleeper.pid).status() != psutil.STATUS_SLEEPING and time.monotonic() < deadline:
            time.sleep(0.01)
        missing = counters.count(1.0, set(), {sleeper.pid}, finds_servers=False).missing
        sleeper.kill()
    for sensor in missing:
        remedy = "A rank that keeps waking up may be working unseen, so such a hang ends only at busy_timeout."
        tell("sensors", NOTE, f"this kernel does not show {sensor.value}", remedy)
    if not missing:
        tell("sensors", OK, "the kernel shows the bytes of files and sockets, and what each thread sleeps on")


def releases() -> None:
    for name, version, newest in tested_versions.untested():
        remedy = "Run `hvdsafe drill stuck`, and your own job once with HVDSAFE_ACTION=warn, before you rely on it."
        tell("versions", WARNING, f"{name} {version} is newer than {newest}, the newest that is tested", remedy)


def cuda() -> None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        tell(
            "cuda",
            NOTE,
            "there is no CUDA driver",
            "Nothing to do on a host without a GPU; in a container, pass --gpus.",
        )
        return
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    how = "context events" if hasattr(driver, "cuCtxRecordEvent") else "cuCtxSynchronize on a thread"
    tell(
        "cuda",
        OK,
        f"the driver supports CUDA {version.value // 1000}.{version.value % 1000 // 10}; the probe uses {how}",
    )


def nvml() -> None:
    import pynvml

    try:
        pynvml.nvmlInit()
        tell("nvml", OK, f"NVML sees {pynvml.nvmlDeviceGetCount()} GPUs")
    except pynvml.NVMLError as error:
        tell(
            "nvml",
            NOTE,
            f"NVML does not start: {error}",
            "Reports will have no GPU figures. On a GPU host, try nvidia-smi.",
        )


def horovod() -> None:
    import hvdsafe
    from hvdsafe.adapters.horovod import horovod_backend as backend

    try:
        backend.version()
        hvd = backend.find()
    except hvdsafe.UsageError as error:
        tell("horovod", PROBLEM, str(error), "Build Horovod in this environment, against this TensorFlow or PyTorch.")
        return
    parts = [name for name in ("mpi", "gloo", "nccl", "cuda") if getattr(hvd, f"{name}_built", bool)()]
    tell("horovod", OK, f"{hvd.__name__} {sys.modules['horovod'].__version__}, built with {', '.join(parts).upper()}")
    _check_frameworks()
    if hvd.mpi_built() and not horovodrun.uses_gloo() and not _mpi_fits():
        return
    _check_job("horovod", hvd.rank, hvd.size)


def torch() -> None:
    from hvdsafe.adapters.torch import torch_collectives

    try:
        import torch.distributed as dist
    except ImportError as error:
        tell("torch", PROBLEM, f"PyTorch cannot be imported ({error})", "Install it in this environment.")
        return
    if not dist.is_available() or not dist.is_gloo_available():
        tell("torch", PROBLEM, "this PyTorch was built without Gloo", "Install a build with torch.distributed.")
        return
    tell("torch", OK, f"torch.distributed, built with GLOO{', NCCL' if dist.is_nccl_available() else ''}")
    _check_versions(["torch"])
    _check_hooks(torch_collectives.HOOKS)
    rank, size = launcher.rank_and_size()
    if size > 1 and "MASTER_ADDR" not in os.environ:
        tell("link", NOTE, "not checked", "Set MASTER_ADDR and MASTER_PORT, or launch with torchrun.")
        return
    dist.init_process_group("gloo", rank=rank, world_size=size, store=dist.HashStore() if size == 1 else None)
    _check_job("torch", dist.get_rank, dist.get_world_size)


def _check_job(backend: str, rank: Callable[[], int], size: Callable[[], int]) -> None:
    import hvdsafe

    base = Path(Options(**resolve({})).dir)
    before = set(base.glob("*"))
    hvdsafe.init(backend=backend, action="warn", warn_after="off")
    hvdsafe.barrier("doctor")
    if rank() == 0:
        _check_link(size(), base, before)
    hvdsafe.barrier("doctor")


def _check_frameworks() -> None:
    from hvdsafe.adapters.horovod import horovod_backend as backend
    from hvdsafe.adapters.tensorflow import keras_3

    frameworks = backend.import_all_frameworks()
    _check_versions(frameworks)
    _check_hooks(backend.hooks_to_install())
    if "tensorflow" in frameworks and keras_3.is_the_default():
        tell("keras", NOTE, f"tf.keras is Keras 3; {keras_3.PROBLEM}", keras_3.REMEDY)


def _check_versions(frameworks: list[str]) -> None:
    versions = [f"hvdsafe {__version__}", f"Python {platform.python_version()}"]
    versions += [f"{name} {sys.modules[name].__version__}" for name in frameworks]
    tell("versions", OK, ", ".join(versions))


def _check_hooks(wanted: Sequence[hooks.Hook]) -> None:
    fits = {hook: hooks.install(hook, on_coarse_use=lambda: None) for hook in wanted}
    tell("covered", OK, ", ".join(hook.name for hook, fit in fits.items() if fit is hooks.Fit.FULL) or "nothing")
    for hook, fit in fits.items():
        if fit in (hooks.Fit.COARSE, hooks.Fit.BLIND):
            level = PROBLEM if fit is hooks.Fit.BLIND else NOTE
            tell("covered", level, f"cannot fully follow {hook.name} in this version", hook.loss)


def _mpi_fits() -> bool:
    from hvdsafe.adapters.horovod import horovod_backend as backend

    def libraries() -> set[str]:
        return set(re.findall(r"/\S*/libmpi(?:ch|_cray|_ibm)?\.so\S*", Path("/proc/self/maps").read_text()))

    remedy = "Rebuild it with Horovod's MPI: MPICC=mpicc pip install --force-reinstall --no-binary mpi4py mpi4py"
    try:
        import mpi4py

        mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        tell("mpi", NOTE, f"mpi4py does not load ({error}), so {backend.WITHOUT_MPI4PY}", backend.GET_MPI4PY)
        return True
    if len(libraries()) > 1:
        tell("mpi", PROBLEM, f"mpi4py and Horovod load different libraries: {', '.join(sorted(libraries()))}", remedy)
        return False
    vendor, version = MPI.get_vendor()
    tell("mpi", OK, f"mpi4py and Horovod both use {vendor} {'.'.join(map(str, version))} ({''.join(libraries())})")
    if MPI.Init_thread(MPI.THREAD_MULTIPLE) == MPI.THREAD_MULTIPLE:
        tell("threads", OK, "MPI allows several threads")
    else:
        tell("threads", NOTE, "MPI lacks MPI_THREAD_MULTIPLE", "Votes will go through Horovod, which is slower.")
    return True


def _check_link(size: int, base: Path, before: set[Path]) -> None:
    if size == 1:
        tell("link", NOTE, "not checked with one process", "Run it across your hosts, under mpirun or torchrun.")
        return
    lost, deadline = None, time.monotonic() + 10
    while lost != [] and time.monotonic() < deadline:
        time.sleep(0.2)
        for answer in filter(
            None, [requests.ask(folder, Kind.STATUS, 3.0) for folder in set(base.glob("[!.]*")) - before]
        ):
            if answer["ranks"][0]["pid"] == os.getpid():
                lost = [entry["rank"] for entry in answer["ranks"] if entry["role"] == Role.LOST.value]
    if lost is None:
        tell("link", NOTE, "not checked", "It needs a writable report folder, and enabled=true.")
    elif lost:
        remedy = "Open a range of TCP ports between the hosts and set HVDSAFE_PORTS, or choose HVDSAFE_INTERFACE."
        tell("link", PROBLEM, f"the monitors of {name_ranks(lost)} do not reach rank 0's", remedy)
    else:
        tell("link", OK, f"the monitors of all {size} ranks are in touch")


HOST_CHECKS = {
    "folder": report_folder,
    "ptrace": ptrace,
    "sensors": sensors,
    "cuda": cuda,
    "nvml": nvml,
    "releases": releases,
}
_CHECKS = {**HOST_CHECKS, "horovod": horovod, "torch": torch}

if __name__ == "__main__":
    _CHECKS[sys.argv[1]]()
