"""Writes GPU core dumps around real cubins, in the layout of NVIDIA's cudacoredump.h."""

import functools
import io
import struct
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

PENDING, ACTIVE = 1, 2
_NAMES = {5: "regs", 7: "relfimg", 9: "devtbl", 10: "ctxtbl", 11: "smtbl", 12: "gridtbl", 13: "ctatbl", 14: "wptbl"}
_NAMES.update({8: "bt", 15: "lntbl", 16: "modtbl", 17: "pred"})
_TYPES = {name: 0x80000000 + number for number, name in _NAMES.items()}
# The size of an entry, with the oldest drivers and with R575.
_SIZES = {"gridtbl": (104, 136), "smtbl": (8, 40), "ctatbl": (24, 56), "wptbl": (32, 64), "lntbl": (48, 56)}
_STRINGS = b"\0Stand-in GPU\0GA100\0sm_80\0"
_ILLEGAL_ADDRESS = 14

CONV = "_ZN5cudnn4convILi128EfEEvPKT0_PS1_"
CONV_NAME = "void cudnn::conv<128, float>(float const*, float*)"
NCCL = "_Z40ncclDevKernel_AllReduce_Sum_f32_RING_LL1P11ncclDevComm"


class Grid(NamedTuple):
    symbol: str
    device: int = 0
    status: int = ACTIVE
    fault: str = ""  # "warp" or "lane": the table that shows it
    blocks: int = 1


@functools.lru_cache(maxsize=None)
def _cubin(symbols):
    kernel = ".visible .entry {}(.param .u64 p) {{ .reg .u64 a; ld.param.u64 a, [p]; st.global.u32 [a], 1; ret; }}\n"
    ptxas = next(Path(sysconfig.get_path("purelib"), "nvidia").rglob("ptxas"))
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "kernels.ptx"), Path(folder, "kernels.cubin")
        source.write_text(".version 7.0\n.target sm_80\n.address_size 64\n" + "".join(map(kernel.format, symbols)))
        subprocess.run([ptxas, "-arch=sm_80", source, "-o", output], check=True, timeout=60)
        return output.read_bytes()


def _loaded_at(address, symbols):
    """The cubin as the driver relocates it, and the entry of each kernel."""
    image, entries = bytearray(_cubin(tuple(symbols))), {}
    elf = ELFFile(io.BytesIO(image))
    table = elf.get_section_by_name(".symtab")
    for number, symbol in enumerate(table.iter_symbols()):
        if symbol["st_info"]["type"] == "STT_FUNC":
            entries[symbol.name] = entry = address + 0x1000 * len(entries)
            struct.pack_into("<Q", image, table["sh_offset"] + 24 * number + 8, entry)
            struct.pack_into("<Q", image, elf["e_shoff"] + 64 * symbol["st_shndx"] + 16, entry)
    return bytes(image), entries


class _Writer:
    def __init__(self, is_old):
        self._is_old = is_old
        self._body, self._names, self._headers = bytearray(64), bytearray(b"\0"), [bytes(64)]
        self._section(".strtab", 3, _STRINGS)

    def _section(self, name, kind, data, link=0, info=0, entry_size=0):
        self._body += bytes(-len(self._body) % 8)
        fields = (len(self._names), kind, 0, 0, len(self._body), len(data), link, info, 1, entry_size)
        self._headers.append(struct.pack("<IIQQQQIIQQ", *fields))
        self._names += name.encode() + b"\0"
        self._body += data
        return len(self._headers) - 1

    def add(self, name, place, entries, link=0, info=0):
        size = _SIZES[name][not self._is_old] if name in _SIZES else max(map(len, entries), default=0)
        data = b"".join(entry.ljust(size, b"\0")[:size] for entry in entries)
        return self._section(f".cudbg.{name}{place}", _TYPES[name], data, link, info, 0 if name == "relfimg" else size)

    def finish(self):
        names = self._section(".shstrtab", 3, bytes(self._names) + b".shstrtab\0")
        count = len(self._headers)
        if count >= 0xFF00:  # ELF then keeps both numbers in the first header
            self._headers[0], count, names = struct.pack("<32xQI20x", count, names), 0, 0xFFFF
        self._body += bytes(-len(self._body) % 8)
        identity = b"\x7fELF\x02\x01\x01\x33\x07"
        fields = (identity, 4, 190, 1, 0, 0, len(self._body), 0, 64, 0, 0, 64, count, names)
        struct.pack_into("<16sHHIQQQIHHHHHH", self._body, 0, *fields)
        return bytes(self._body) + b"".join(self._headers)


def dump(grids, modules=None, is_old=False, lanes=1):
    """`modules` lists the symbols of each loaded module. By default there is one, with the kernels of `grids`."""
    modules = modules or [sorted({grid.symbol for grid in grids})]
    writer, devices = _Writer(is_old), range(1 + max((grid.device for grid in grids), default=0))
    multiprocessors = max(sum(grid.blocks for grid in grids), 1)
    limits = (multiprocessors, 64, 32, 255, 8, 8, 0, 16, 0)
    entries = [struct.pack("<3Q14I", 1, 14, 20, device, device + 1, 0, *limits, 0, 0) for device in devices]
    table = writer.add("devtbl", "", entries)
    for device in devices:
        own = [grid for grid in grids if grid.device == device]
        kernels = _add_modules(writer, table, device, modules)
        _add_device(writer, table, device, own, kernels, multiprocessors, lanes)
    return writer.finish()


def _add_modules(writer, device_table, device, modules):
    """Returns the entry and the module's handle of each kernel."""
    context = struct.pack("<4Q2I", 0xC000 + device, 1 << 40, 2 << 40, 0, device, 1)
    contexts = writer.add("ctxtbl", f".dev{device}", [context], device_table, device)
    handles = [0xA000 + 0x100 * device + number for number in range(len(modules))]
    table = writer.add("modtbl", f".dev{device}.ctx0", [struct.pack("<Q", handle) for handle in handles], contexts)
    kernels = {}
    for number, (handle, symbols) in enumerate(zip(handles, modules)):
        image, entries = _loaded_at(0x7F00_0000_0000 + (handle << 20), symbols)
        writer.add("relfimg", f".dev{device}.ctx0", [image], table, number)
        kernels.update({symbol: (entry, handle) for symbol, entry in entries.items()})
    return kernels


def _add_device(writer, device_table, device, grids, kernels, multiprocessors, lanes):
    entries, blocks = [], []
    for number, grid in enumerate(grids, start=1):
        entry, module = kernels[grid.symbol]
        shape = (grid.blocks, 1, 1, lanes, 1, 1)
        entries.append(
            struct.pack("<7Q10I", number, 0xC000 + device, entry, entry, module, 0, 0, 2, 0, grid.status, 8, *shape)
        )
        blocks += [(number, index, entry, grid.fault) for index in range(grid.blocks * (grid.status == ACTIVE))]
    writer.add("gridtbl", f".dev{device}", entries, device_table, device)
    faults = [bool(fault) for *_, fault in blocks] + [False] * (multiprocessors - len(blocks))
    numbers = [struct.pack("<I4xI", number, _ILLEGAL_ADDRESS * fault) for number, fault in enumerate(faults)]
    places = writer.add("smtbl", f".dev{device}", numbers, device_table, device)
    for number in range(len(blocks), multiprocessors):
        writer.add("ctatbl", f".dev{device}.sm{number}", [], places, number)
    for number, (grid, index, entry, fault) in enumerate(blocks):
        place, mask = f".dev{device}.sm{number}", (1 << lanes) - 1
        block = writer.add("ctatbl", place, [struct.pack("<QI", grid, index)], places, number)
        warp = struct.pack("<Q5I", entry * (fault == "warp"), 0, mask, mask, 0, fault == "warp")
        warps = writer.add("wptbl", f"{place}.cta0", [warp], block)
        exception = _ILLEGAL_ADDRESS if fault else 0
        threads = [struct.pack("<2Q5I", entry + 16, 16, lane, lane, 0, 0, exception) for lane in range(lanes)]
        table = writer.add("lntbl", f"{place}.cta0.wp0", threads, warps)
        for lane in range(lanes):
            for name in ("regs", "pred"):
                writer.add(name, f"{place}.cta0.wp0.ln{lane}", [bytes(4)] * 8, table, lane)
