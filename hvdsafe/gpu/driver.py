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
# Each has the driver's name, the runtime's name, and the runtime's text.
STICKY = {
    214: ("ECC_UNCORRECTABLE", "ECCUncorrectable", "uncorrectable ECC error encountered"),
    220: ("NVLINK_UNCORRECTABLE", "NvlinkUncorrectable", "uncorrectable NVLink error detected"),
    226: ("CONTAINED", "Contained", "Invalid access of peer GPU memory over nvlink or a hardware error"),
    700: ("ILLEGAL_ADDRESS", "IllegalAddress", "an illegal memory access was encountered"),
    702: ("LAUNCH_TIMEOUT", "LaunchTimeout", "the launch timed out and was terminated"),
    710: ("ASSERT", "Assert", "device-side assert triggered"),
    714: ("HARDWARE_STACK_ERROR", "HardwareStackError", "hardware stack error"),
    715: ("ILLEGAL_INSTRUCTION", "IllegalInstruction", "an illegal instruction was encountered"),
    716: ("MISALIGNED_ADDRESS", "MisalignedAddress", "misaligned address"),
    717: ("INVALID_ADDRESS_SPACE", "InvalidAddressSpace", "operation not supported on global/shared address space"),
    718: ("INVALID_PC", "InvalidPc", "invalid program counter"),
    719: ("LAUNCH_FAILED", "LaunchFailure", "unspecified launch failure"),
    721: ("TENSOR_MEMORY_LEAK", "TensorMemoryLeak", "tensor memory not completely freed"),
    810: ("MPS_CLIENT_TERMINATED", "MpsClientTerminated", "the MPS client has been terminated by the server"),
    911: ("EXTERNAL_DEVICE", "ExternalDevice", "in external entity outside of CUDA"),
    999: ("UNKNOWN", "Unknown", "unknown error"),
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
        """Returns the driver, if something else in this process has loaded it."""
        try:
            return cls(ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD))
        except OSError:
            return None

    @property
    def has_context_events(self) -> bool:
        return "cuCtxRecordEvent" in self._functions

    def has_started(self) -> bool:
        return self._call_unchecked("cuDeviceGetCount", byref(c_int())) == 0

    def active_devices(self) -> dict[int, int]:
        """Maps the ordinal to the handle, for each device whose primary context exists."""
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
        # Only for active devices, since retaining creates a context, and only on threads of the probe's own.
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
        """Returns an event behind all the work of `context`, or with None behind that of the default stream."""
        event = self.new_event()
        try:
            if context is None:
                self.record(event, stream=0)
            else:
                self._call("cuCtxRecordEvent", context, event)
            yield event
        finally:
            self.destroy_event(event)

    def new_event(self) -> c_void_p:
        event = c_void_p()
        self._call("cuEventCreate", byref(event), _EVENT_DISABLE_TIMING)
        return event

    def record(self, event: c_void_p, stream: int) -> None:
        self._call("cuEventRecord", event, stream)

    def destroy_event(self, event: c_void_p) -> None:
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
