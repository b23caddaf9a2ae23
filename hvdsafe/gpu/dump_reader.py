"""Prints the kernels in a GPU core dump as JSON: `python -m hvdsafe.gpu.dump_reader FILE`.

The layout is that of NVIDIA's cudacoredump.h. It runs apart from the monitor, since a dump may be huge or damaged.
"""

from __future__ import annotations

import collections
import ctypes
import io
import json
import os
import struct
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from elftools.elf.elffile import ELFFile

from hvdsafe.model.evidence import Kernel
from hvdsafe.util import codec
from hvdsafe.util.text import shorten

_RELOCATED_IMAGE, _GRIDS, _BLOCKS, _WARPS, _LANES, _MODULES = (0x80000000 + n for n in (7, 12, 13, 14, 15, 16))
_SECTION_TYPE = struct.Struct("<4xI56x")
# The beginnings of the tables' entries. Each driver may add fields to their ends.
_GRID = struct.Struct("<Q16xQQ24xI")
_HANDLE_SIZE = 8  # a module's own, or a block's grid
_WARP_HAS_ERROR = struct.Struct("<24xI")
_LANE_EXCEPTION = struct.Struct("<32xI")
_ACTIVE, _SLEEPING = 2, 3
_MOST_KERNELS = 16
_LONGEST_NAME = 4000


class DumpError(Exception):
    pass


class _Grid(NamedTuple):
    device: int
    id: int
    entry: int
    module: int
    status: int


class _Dump:
    def __init__(self, file: BinaryIO) -> None:
        self._elf: Any = ELFFile(file)
        self._size = os.fstat(file.fileno()).st_size
        if (self._elf["e_type"], self._elf["e_machine"]) != ("ET_CORE", "EM_CUDA"):
            raise DumpError("it is no GPU core dump")
        # There are several sections for each of the GPU's threads, which would take the library minutes to parse.
        headers = self._bytes(self._elf["e_shoff"], self._elf.num_sections() * _SECTION_TYPE.size)
        self._numbers: dict[int, list[int]] = collections.defaultdict(list)
        for number, (kind,) in enumerate(_SECTION_TYPE.iter_unpack(headers)):
            self._numbers[kind].append(number)
        if not self._numbers[_GRIDS]:
            raise DumpError("it has no table of kernels")

    def _bytes(self, start: int, size: int) -> bytes:
        if start + size > self._size:
            raise DumpError("it is cut short")
        self._elf.stream.seek(start)
        return bytes(self._elf.stream.read(size))

    def _sections(self, kind: int) -> Iterator[Any]:
        return map(self._elf.get_section, self._numbers[kind])

    def _entries(self, table: Any, layout: struct.Struct) -> list[tuple[int, ...]]:
        data = self._bytes(table["sh_offset"], table["sh_size"])
        return [layout.unpack_from(data, start) for start in range(0, len(data), table["sh_entsize"] or layout.size)]

    def _parent(self, section: Any) -> Any:
        return self._elf.get_section(section["sh_link"])

    def _handle_of_owner(self, section: Any) -> int:
        # A section belongs to one entry of its parent's table.
        table = self._parent(section)
        start = table["sh_offset"] + section["sh_info"] * (table["sh_entsize"] or _HANDLE_SIZE)
        return int.from_bytes(self._bytes(start, _HANDLE_SIZE), "little")

    def _tables_with(self, kind: int, flag: struct.Struct) -> list[Any]:
        return [table for table in self._sections(kind) if any(value for (value,) in self._entries(table, flag))]

    def grids(self) -> list[_Grid]:
        tables = self._sections(_GRIDS)
        return [_Grid(table["sh_info"], *entry) for table in tables for entry in self._entries(table, _GRID)]

    def faulted(self) -> set[tuple[int, int]]:
        """Returns each grid in which a warp or a thread has hit an error, as its device and id."""
        warps = self._tables_with(_WARPS, _WARP_HAS_ERROR)
        warps = warps or list(map(self._parent, self._tables_with(_LANES, _LANE_EXCEPTION)))
        return {(self._parent(self._parent(table))["sh_info"], self._handle_of_owner(table)) for table in warps}

    def symbol_of(self, grid: _Grid) -> str:
        for image in self._sections(_RELOCATED_IMAGE):
            if self._handle_of_owner(image) == grid.module:
                module: Any = ELFFile(io.BytesIO(self._bytes(image["sh_offset"], image["sh_size"])))
                for symbol in module.get_section_by_name(".symtab").iter_symbols():
                    if symbol["st_value"] == grid.entry and symbol["st_info"]["type"] == "STT_FUNC":
                        return str(symbol.name)
        raise DumpError("it lacks the code of a running kernel")


def kernels_in(path: str) -> list[Kernel]:
    """Returns those that have faulted, or else those that run. Raises DumpError, and nothing else."""
    try:
        with open(path, "rb") as file:
            dump = _Dump(file)
            grids = dump.grids()
            running = [grid for grid in grids if grid.status in (_ACTIVE, _SLEEPING)]
            faulted = set() if len(grids) == len(running) == 1 else dump.faulted()  # that takes seconds on a full GPU
            chosen = [grid for grid in grids if (grid.device, grid.id) in faulted] or running
            distinct = list({(grid.device, grid.entry): grid for grid in chosen}.values())[:_MOST_KERNELS]
            return [Kernel(_demangled(dump.symbol_of(grid)), grid.device) for grid in distinct]
    except DumpError:
        raise
    except Exception as error:  # the library raises all kinds on damaged input
        raise DumpError(f"it is damaged or cut short ({shorten(repr(error), 120)})") from error


def _demangled(symbol: str) -> str:
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    # Without the prefix, a C function named `f` would be read as the type `float`.
    name = demangle(symbol.encode(), None, None, None) if symbol.startswith("_Z") else None
    return shorten(name.decode(errors="replace") if name else symbol, _LONGEST_NAME)


if __name__ == "__main__":
    try:
        json.dump(codec.encode(kernels_in(sys.argv[1])), sys.stdout)
    except DumpError as problem:
        sys.exit(str(problem))
