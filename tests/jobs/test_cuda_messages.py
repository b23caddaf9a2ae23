"""The sticky errors, in the words of NVIDIA's own runtime library, which gives them without a GPU."""

import ctypes
import sysconfig
from pathlib import Path

import pytest

from hvdsafe.gpu.driver import STICKY
from tests.unit.test_log_scanner import hear

FORMS = [
    "RuntimeError: CUDA error: {text}",
    "horovod.common.exceptions.HorovodInternalError: cudaEventSynchronize failed: {text}",
    "  what():  cudaEventQuery failed: {text}",
    "F ./tensorflow/core/kernels/conv.h:1] Non-OK-status: GpuLaunchKernel() status: Internal: {text}",
    "cupy_backends.cuda.api.runtime.CUDARuntimeError: {name}: {text}",
]


def lines_for(code):
    runtime = ctypes.CDLL(str(next(Path(sysconfig.get_path("purelib"), "nvidia").rglob("libcudart.so*"))))
    runtime.cudaGetErrorString.restype = runtime.cudaGetErrorName.restype = ctypes.c_char_p
    text, name = runtime.cudaGetErrorString(code).decode(), runtime.cudaGetErrorName(code).decode()
    return [form.format(text=text, name=name) for form in FORMS]


@pytest.mark.parametrize("code", sorted(set(STICKY) - {999}))
def test_a_sticky_error_is_recognised_in_every_form(code):
    assert [line for line in lines_for(code) if not hear(line).gpu_fault] == []


def test_an_unknown_error_counts_only_once_cuda_has_started():
    assert [hear(line).gpu_fault for line in lines_for(999)] == [True, True, True, False, False]
    assert not hear("RuntimeError: CUDA unknown error - this may be due to an incorrect environment").gpu_fault


def test_no_other_error_is_taken_for_one():
    earlier_launch_failure = 53
    others = [line for code in set(range(1000)) - {*STICKY, earlier_launch_failure} for line in lines_for(code)[:2]]
    others.append("a.cc:7:3: runtime error: load of misaligned address 0x01 for type 'int'")
    assert [line for line in others if hear(line).gpu_fault] == []
