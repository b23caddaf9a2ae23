"""Compiles the simulator against the headers in this Python's environment, so that it fits the frameworks there."""

import hashlib
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
_WHEELS = Path(sysconfig.get_path("purelib"), "nvidia")
_CACHE = Path(sysconfig.get_path("data"), "simulator")
_DRIVER = ("gpu.cc", "driver.cc", "core_dumps.cc", "faults.cc")
# TensorFlow opens these by their names, and uses no GPU if one is missing.
_TENSORFLOW_OPENS = (
    "libcudart.so.12", "libcublas.so.12", "libcublasLt.so.12", "libcudnn.so.8", "libcufft.so.11", "libcusolver.so.11",
    "libcusparse.so.12",
)  # fmt: skip


def _library(name, sources, headers, flags=()):
    """Returns its path. It is compiled only once for the same sources and flags."""
    includes = [f"-I{str(next(_WHEELS.rglob(header)))[: -len(header)]}" for header in headers]
    content = b"".join(path.read_bytes() for path in sorted([*HERE.glob("*.h"), *map(HERE.joinpath, sources)]))
    path = _CACHE / hashlib.sha256(content + repr([includes, flags]).encode()).hexdigest()[:16] / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # other tests may be compiling it too
            command = ["g++", "-std=c++17", "-shared", "-fPIC", "-pthread", "-Wall", "-Werror", f"-Wl,-soname,{name}"]
            subprocess.run(
                [*command, *includes, *sources, *flags, "-o", f"{folder}/out"], cwd=HERE, check=True, timeout=300
            )
            os.replace(f"{folder}/out", path)
    return path


def drivers(folder, *flags):
    """Puts the driver and NVML in `folder`, for LD_LIBRARY_PATH."""
    for_cuda = [flag for flag in flags if "PROCESSES_VERSION" not in flag]
    for path in (
        _library("libcuda.so.1", _DRIVER, ["cuda.h"], for_cuda),
        _library("libnvidia-ml.so.1", ["nvml.cc"], ["nvml.h"], flags),
    ):
        (folder / path.name).symlink_to(path)
    return folder


def environment(folder, for_tensorflow=False):
    """Returns the variables with which a program finds four simulated GPUs."""
    headers, driver = ["cuda.h", "crt/host_defines.h"], str(_library("libcuda.so.1", _DRIVER, ["cuda.h"], []))
    runtime = _library("libcudart.simulated.so", ["runtime.cc", "kernels.cc"], headers, [driver])
    nccl = _library("libnccl.simulated.so", ["nccl.cc"], [*headers, "nv/target", "nccl.h"], [driver, str(runtime)])
    for name in _TENSORFLOW_OPENS if for_tensorflow else ():
        (folder / name).symlink_to(runtime)
    (folder / "libcuda.so").symlink_to(driver)  # Horovod opens it by this name
    return {
        "LD_LIBRARY_PATH": str(drivers(folder)),
        "LD_PRELOAD": f"{runtime} {nccl}",
        "SIMULATED_GPU_DIR": str(folder),
        "SIMULATED_GPUS": "4",
    }


def hang_op(folder):
    """A TensorFlow op for the CPU that hangs in the driver, which must be in `folder`."""
    ask = "from tensorflow import sysconfig as s; print(*s.get_compile_flags(), *s.get_link_flags(), sep='|')"
    flags = subprocess.check_output([sys.executable, "-c", ask], timeout=120, text=True).strip().split("|")
    command = ["g++", "-std=c++14", "-w", "-shared", "-fPIC", "hang_op.cc", f"-L{folder}", "-l:libcuda.so.1", *flags]
    subprocess.run([*command, "-o", folder / "hang_op.so"], cwd=HERE, check=True, timeout=120)
    return folder / "hang_op.so"
