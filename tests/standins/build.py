"""Compiles the stand-ins."""

import importlib.metadata
import importlib.util
import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def _compile(compiler, source, output, *flags):
    subprocess.run([compiler, "-O0", "-g", str(HERE / source), "-o", str(output), *flags], check=True, timeout=120)
    return output


def _folder_of(header, package):
    return next(file.locate().parent for file in importlib.metadata.files(package) if file.name == header)


def drivers(folder, *flags):
    """Builds both libraries in `folder`, for LD_LIBRARY_PATH."""
    for name, header, package in (
        ("libcuda", "cuda.h", "nvidia-cuda-runtime"),
        ("libnvidia-ml", "nvml.h", "nvidia-nvml-dev"),
    ):
        library = (
            "-shared",
            "-fPIC",
            "-Wall",
            "-Werror",
            f"-Wl,-soname,{name}.so.1",
            f"-I{_folder_of(header, package)}",
        )
        _compile("cc", f"{name}.c", folder / f"{name}.so.1", *library, *flags)
    return folder


def hang_op(folder):
    tensorflow = Path(importlib.util.find_spec("tensorflow").origin).parent
    libraries = ("-l:libtensorflow_framework.so.2", "-l:libtensorflow_cc.so.2", "-l:libcuda.so.1")
    flags = ("-std=c++17", "-shared", "-fPIC", f"-I{tensorflow}/include", f"-L{tensorflow}", f"-L{folder}")
    return _compile("c++", "hang_op.cc", folder / "hang_op.so", *flags, *libraries)


def no_ptrace(folder):
    return _compile("cc", "no_ptrace.c", folder / "no_ptrace")
