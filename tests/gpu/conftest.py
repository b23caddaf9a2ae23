import os
import subprocess
import sys

import pytest


def _succeeds(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=120).returncode == 0


@pytest.fixture(scope="session")
def is_real():
    if not _succeeds("import torch; assert torch.version.cuda"):
        pytest.skip("needs a CUDA build of PyTorch")
    return _succeeds("import ctypes; assert ctypes.CDLL('libcuda.so.1').cuInit(0) == 0")


@pytest.fixture
def card(is_real, request):
    """The variables with which a program finds the one GPU."""
    if is_real:
        return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]}
    return {**request.getfixturevalue("gpus"), "SIMULATED_GPUS": "1"}
