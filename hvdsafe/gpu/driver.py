"""The CUDA driver API through ctypes, which releases the GIL in every call. Nothing here initialises CUDA."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any

NOT_READY = 600
# After one of these, the context is lost. cuda.h calls all but 214, 220 and 999 sticky.
STICKY = {
    214: "CUDA_ERROR_ECC_UNCORRECTABLE",
    220: "CUDA_ERROR_NVLINK_UNCORRECTABLE",
    226: "CUDA_ERROR_CONTAINED",
    700: "CUDA_ERROR_ILLEGAL_ADDRESS",
    702: "CUDA_ERROR_LAUNCH_TIMEOUT",
    710: "CUDA_ERROR_ASSERT",
    714: "CUDA_ERROR_HARDWARE_STACK_ERROR",
    715: "CUDA_ERROR_ILLEGAL_INSTRUCTION",
    716: "CUDA_ERROR_MISALIGNED_ADDRESS",
    717: "CUDA_ERROR_INVALID_ADDRESS_SPACE",
    718: "CUDA_ERROR_INVALID_PC",
    719: "CUDA_ERROR_LAUNCH_FAILED",
    721: "CUDA_ERROR_TENSOR_MEMORY_LEAK",
    810: "CUDA_ERROR_MPS_CLIENT_TERMINATED",
    911: "CUDA_ERROR_EXTERNAL_DEVICE",
    999: "CUDA_ERROR_UNKNOWN",
}
_EVENT_DISABLE_TIMING = 2
_CAPTURE_MODE_RELAXED = 2

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuCtxRecordEvent": (c_void_p, c_void_p),
    "cuCtxSetCurrent": (c_void_p,),
    "cuCtxSynchronize": (),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGetPCIBusId": (c_char_p, c_int, c_int),
    "cuDevicePrimaryCtxGetState": (c_int, POINTER(c_uint), POINTER(c_int)),
    "cuDevicePrimaryCtxRelease": (c_int,),
    "cuDevicePrimaryCtxRelease_v2": (c_int,),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuEventCreate": (POINTER(c_void_p), c_uint),
    "cuEventDestroy_v2": (c_void_p,),
    "cuEventQuery": (c_void_p,),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
}


class DriverError(Exception):
    def __init__(self, code: int, name: str) -> None:
        super().__init__(name)
        self.code = code


class Driver:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._functions = {name: getattr(library, name) for name in _SIGNATURES if hasattr(library, name)}
        for name, function in self._functions.items():
            function.argtypes = _SIGNATURES[name]

    @classmethod
    def loaded(cls) -> Driver | None:
        """The driver, if something else in this process has loaded it."""
        try:
            return cls(ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD))
        except OSError:
            return None

    @property
    def has_context_events(self) -> bool:
        return "cuCtxRecordEvent" in self._functions

    def active_devices(self) -> dict[int, int]:
        """Ordinal to handle, for each device whose primary context exists."""
        count = c_int()
        if self._call_unchecked("cuDeviceGetCount", byref(count)) != 0:
            return {}  # CUDA is not initialised
        active = {}
        for ordinal in range(count.value):
            device, flags, is_active = c_int(), c_uint(), c_int()
            self._call("cuDeviceGet", byref(device), ordinal)
            self._call("cuDevicePrimaryCtxGetState", device, byref(flags), byref(is_active))
            if is_active.value:
                active[ordinal] = device.value
        return active

    def pci_bus_id(self, device: int) -> str:
        buffer = ctypes.create_string_buffer(32)
        self._call("cuDeviceGetPCIBusId", buffer, len(buffer), device)
        return buffer.value.decode()

    @contextlib.contextmanager
    def current_context(self, device: int) -> Iterator[c_void_p]:
        """Only for active devices, since retaining creates a context, and only on threads of the probe's own."""
        context = c_void_p()
        self._call("cuDevicePrimaryCtxRetain", byref(context), device)
        try:
            self._call("cuCtxSetCurrent", context)
            self._call_unchecked("cuThreadExchangeStreamCaptureMode", byref(c_int(_CAPTURE_MODE_RELAXED)))
            yield context
        finally:
            self._call_unchecked("cuCtxSetCurrent", None)
            release = "cuDevicePrimaryCtxRelease"
            self._call_unchecked(f"{release}_v2" if f"{release}_v2" in self._functions else release, device)

    @contextlib.contextmanager
    def event_after(self, context: c_void_p | None) -> Iterator[c_void_p]:
        """An event behind all the work of `context`, or with None behind that of the default stream."""
        event = c_void_p()
        self._call("cuEventCreate", byref(event), _EVENT_DISABLE_TIMING)
        try:
            if context is None:
                self._call("cuEventRecord", event, None)
            else:
                self._call("cuCtxRecordEvent", context, event)
            yield event
        finally:
            self._call_unchecked("cuEventDestroy_v2", event)

    def is_done(self, event: c_void_p) -> bool:
        return self._call("cuEventQuery", event, allowed=NOT_READY) == 0

    def synchronize(self) -> None:
        self._call("cuCtxSynchronize")

    def _call_unchecked(self, name: str, *arguments: object) -> int:
        not_supported = 801
        return int(self._functions[name](*arguments)) if name in self._functions else not_supported

    def _call(self, name: str, *arguments: object, allowed: int = 0) -> int:
        code = self._call_unchecked(name, *arguments)
        if code not in (0, allowed):
            text = c_char_p()
            self._call_unchecked("cuGetErrorName", code, byref(text))
            raise DriverError(code, text.value.decode() if text.value else f"CUDA error {code}")
        return code
