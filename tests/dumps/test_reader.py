"""The reader of GPU core dumps, on generated dumps around real cubins."""

import random
import re
import shutil
import subprocess

import pytest

from hvdsafe.gpu.dump_reader import DumpError, kernels_in
from tests.simulator.dumps import CONV, CONV_NAME, NCCL, PENDING, Grid, dump

MODULES = [
    [CONV, "f", "triton_poi_fused_add_0"],
    [NCCL, "_Z4spiny", "_ZN12_GLOBAL__N_16reduceIdLb1EEEvPT_i"],
    ["_ZN2at6native29vectorized_elementwise_kernelILi4ENS0_11FillFunctorIfEEEEviT0_", "ampere_sgemm_128x64_tn"],
]


def names(path):
    return [kernel.name for kernel in kernels_in(str(path))]


@pytest.fixture
def write(tmp_path):
    def write(data):
        (tmp_path / "dump").write_bytes(data)
        return tmp_path / "dump"

    return write


def drawn(seed):
    draw = random.Random(seed)
    symbols = draw.sample([symbol for module in MODULES for symbol in module], 4)
    grids = [Grid(symbol, draw.randrange(2), blocks=draw.randint(1, 3)) for symbol in symbols[: draw.randint(1, 3)]]
    grids[0] = grids[0]._replace(fault=draw.choice(["", "", "warp", "lane"]))
    grids.append(Grid(symbols[3], status=PENDING))
    draw.shuffle(grids)
    return dump(grids, draw.sample(MODULES, 3), is_old=draw.random() < 0.3, lanes=draw.choice([1, 32]))


def test_a_running_kernel_is_named_and_a_queued_one_is_not(write):
    assert names(write(dump([Grid(NCCL, status=PENDING), Grid(CONV), Grid("f")], MODULES))) == [CONV_NAME, "f"]


@pytest.mark.parametrize("fault", ["warp", "lane"])
@pytest.mark.parametrize("is_old", [False, True])
def test_the_faulting_kernel_is_named_among_others(write, fault, is_old):
    (kernel,) = kernels_in(str(write(dump([Grid(NCCL), Grid(CONV, device=1, fault=fault)], MODULES, is_old))))
    assert (kernel.name, kernel.device) == (CONV_NAME, 1)


def test_an_idle_gpu_has_no_kernel(write):
    assert names(write(dump([], MODULES))) == []


def test_a_full_gpu_has_more_sections_than_an_elf_header_can_count(write):
    assert names(write(dump([Grid(CONV, blocks=1100)], lanes=32))) == [CONV_NAME]


@pytest.mark.parametrize("seed", range(4))
def test_damage_gives_an_error_of_ours_or_names(write, seed):
    draw, whole, refused = random.Random(seed), drawn(seed), 0
    for _ in range(100):
        damaged = bytearray(whole)
        for _ in range(draw.choice([1, 8, 64])):
            at = draw.choice([draw.randrange(64), draw.randrange(len(whole)), len(whole) - draw.randrange(1, 1000)])
            damaged[at] = draw.choice([0, 0xFF, draw.randrange(256)])
        try:
            assert all(isinstance(name, str) for name in names(write(damaged)))
        except DumpError:
            refused += 1
    assert 0 < refused < 100


def test_a_dump_that_is_cut_short_anywhere_is_refused(write):
    whole = drawn(0)
    for size in [0, 63, len(whole) - 1, *random.Random(0).sample(range(len(whole)), 50)]:
        with pytest.raises(DumpError, match="cut short"):
            names(write(whole[:size]))


@pytest.mark.skipif(not shutil.which("cuda-gdb"), reason="`make test-dumps` installs cuda-gdb")
@pytest.mark.parametrize("seed", range(20))
def test_it_agrees_with_cuda_gdb(write, seed):
    path = write(drawn(seed))

    def ask(*commands):
        words = [word for command in (f"target cudacore {path}", *commands) for word in ("-ex", command)]
        result = subprocess.run(["cuda-gdb", "-nx", "-batch", *words], capture_output=True, text=True, timeout=60)
        assert result.returncode == 0, result
        return result.stdout

    kernels = re.findall(r"^\*? +(\d+) .* Active ", ask("info cuda kernels"), re.MULTILINE)
    shown = [ask(f"cuda kernel {kernel}", "echo ===", "info symbol $pc", "info cuda lanes") for kernel in kernels]
    shown = [text.partition("===")[2] for text in shown]
    faulted = [text for text in shown if "Illegal Address" in text]
    theirs = [text.partition(" + 16 in section")[0] for text in faulted or shown]
    assert theirs and sorted(theirs) == sorted(names(path)), shown
