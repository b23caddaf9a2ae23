"""Reads CUDA's error messages, in the wording of TensorFlow 1.x and 2.x, PyTorch and Horovod."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from hvdsafe.gpu.driver import STICKY
from hvdsafe.model.evidence import LastWords
from hvdsafe.model.signatures import Signature

_MISALIGNED, _UNKNOWN = 716, 999


def _fault_patterns() -> Iterator[str]:
    for code, (driver_name, runtime_name, text) in STICKY.items():
        names = rf"CUDA_ERROR_{driver_name}\b|cudaError{runtime_name}\b"
        if code == _UNKNOWN:  # also the answer of a host without a usable GPU, but then nothing gets as far as a wait
            yield rf"(cu(da)?\w+(Synchronize|Query)\b|failed to enqueue|Error polling).{{0,60}}({names}|{text})"
            yield f"CUDA error: {text}|Cuda failure (999 )?'{text}'"  # PyTorch words a failed start in another way
        elif code == _MISALIGNED:  # sanitizers say this of the host's memory too
            yield rf"{names}|(CUDA|[Cc]uda|INTERNAL|Internal).{{0,200}}{text}"
        else:
            yield f"{names}|{text}"


_FAULT = re.compile("|".join(_fault_patterns()))
_LIBRARY_ERROR = re.compile(r"CU(DNN|BLAS|SOLVER|FFT)_STATUS_(?!SUCCESS)\w+|CUDA_ERROR_\w+|unhandled cuda error")
_OUT_OF_MEMORY = re.compile(r"OUT_OF_MEMORY|_ALLOC_FAILED|(?i:out of memory)|OOM when allocating|ResourceExhausted")
_HARMLESS = re.compile(r"failed call to cuInit|CUDA_ERROR_NO_DEVICE")
_FATAL = re.compile(
    r"(^|: |\] )F \S+:\d+\]|^F\d{4} [\d:.]+ |Check failed: |symbol lookup error|^\s*what\(\):|Assertion .* failed"
    r"|double free|corrupted (size|double)|stack smashing|free\(\): invalid|^\*\*\* An error occurred in MPI"
)
_TIMESTAMP = re.compile(r"^\d{4}-\d\d-\d\d [\d:.]+: ")


def is_gpu_fault(line: str) -> bool:
    return bool(_FAULT.search(line))


def may_be_fatal(line: str) -> bool:
    # An allocator that ran out of memory and carried on does not count.
    if _HARMLESS.search(line):
        return False
    is_library_error = _LIBRARY_ERROR.search(line) and "OUT_OF_MEMORY" not in line
    return bool(_FAULT.search(line) or _FATAL.search(line) or is_library_error or Signature.NETWORK_ERROR.is_in(line))


def last_words(errors: Sequence[str], tail: Sequence[str]) -> LastWords:
    """Picks the first fatal error, not its echoes."""
    fault = next(filter(is_gpu_fault, errors), "")
    quote = _TIMESTAMP.sub("", fault or next(iter(errors), "")).strip()
    network_error = next(filter(Signature.NETWORK_ERROR.is_in, errors), "")
    return LastWords(quote, bool(fault), is_out_of_memory(quote), tuple(tail), network_error)


def is_unknown_error(text: str) -> bool:
    """Returns whether it names the error that a GPU gives once it has fallen off the bus."""
    return bool(re.search(f"CUDA_ERROR_UNKNOWN|{STICKY[_UNKNOWN][2]}", text))


def is_out_of_memory(text: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(text))
