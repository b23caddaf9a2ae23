"""Guesses from a frame's line whether it is in a blocking call of mpi4py. That is compiled, so it has no frame."""

from __future__ import annotations

import dis
import functools
import re
import sys
import types

_MPI_WAIT = re.compile(
    r"[Bb]arrier|[Bb]cast|[Aa]ll(reduce|gather|toall)v?|(Gather|Scatter)v?|Reduce|[Rr]ecv|[Ss]endrecv|Wait(all|any)?"
)


def mpi_call_in(frame: types.FrameType) -> str:
    """Returns the name of the call, or nothing."""
    return _only_mpi_call_on_line(frame.f_code, frame.f_lasti) if "mpi4py.MPI" in sys.modules else ""


@functools.lru_cache(maxsize=64)
def _only_mpi_call_on_line(code: types.CodeType, offset: int) -> str:
    starts = [start for start, _ in dis.findlinestarts(code)]
    first = max((start for start in starts if start <= offset), default=0)
    end = min((start for start in starts if start > offset), default=len(code.co_code))
    line = [found for found in dis.get_instructions(code) if first <= found.offset < end]
    names = [found.argval for found in line if found.opname in ("LOAD_ATTR", "LOAD_METHOD")]
    is_one_call = sum(found.opname.startswith("CALL") for found in line) == 1
    return next(filter(_MPI_WAIT.fullmatch, names), "") if is_one_call else ""
