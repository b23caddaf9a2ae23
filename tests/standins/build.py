"""Compiles the stand-ins."""

import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def _compile(source, output, *flags):
    subprocess.run(["cc", "-O0", "-g", str(HERE / source), "-o", str(output), *flags], check=True, timeout=120)
    return output


def preloaded(name, folder):
    """A library for LD_PRELOAD or ctypes."""
    return _compile(f"{name}.c", folder / f"{name}.so", "-shared", "-fPIC", "-ldl", "-pthread")


def no_ptrace(folder):
    return _compile("no_ptrace.c", folder / "no_ptrace")
