"""The probe and NVML on a real GPU: `python -m pytest tests/gpu -s`. It needs pytest and nvcc, and no Horovod.

Each case runs in a child process. Figures that the driver's documentation leaves open are printed, not asserted.
"""

import json
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PRELUDE = """
import ctypes, json, os, sys, threading, time
import hvdsafe
from hvdsafe.gpu.driver import Driver
from hvdsafe.gpu.probe import probe

def start():
    kernels = ctypes.CDLL(sys.argv[1])
    assert kernels.start() == 0
    return kernels

def finding(seconds):
    (found,) = probe.run(seconds, probe.wait_for_default_stream)
    return found["state"], found["compute"]

if sys.argv[2] == "synchronize":  # as on a driver older than CUDA 12.5
    Driver.has_context_events = False
"""
both_ways = pytest.mark.parametrize("way", ["event", "synchronize"])


def has_gpu():
    check = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    return subprocess.run([sys.executable, "-c", check], capture_output=True, timeout=60).returncode == 0


pytestmark = pytest.mark.skipif(not shutil.which("nvcc") or not has_gpu(), reason="needs a GPU and nvcc")


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    library = tmp_path_factory.mktemp("kernels") / "kernels.so"
    flags = ["-shared", "-arch=native", "-Xcompiler", "-fPIC"]
    subprocess.run(["nvcc", *flags, HERE / "kernels.cu", "-o", library], check=True, timeout=300)
    return lambda program, way="event": [sys.executable, "-c", PRELUDE + textwrap.dedent(program), str(library), way]


@pytest.fixture
def run(command):
    def run(program, way="event"):
        result = subprocess.run(command(program, way), cwd=HERE.parents[1], capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        print(result.stdout, end="")
        return result.stdout

    return run


def test_the_probe_creates_no_context(run):
    run("""
        cuda = ctypes.CDLL("libcuda.so.1")
        assert probe.run(1) == [] and cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 3
        assert cuda.cuInit(0) == 0 and probe.run(1) == [] and Driver.loaded().active_devices() == {}
    """)


@both_ways
def test_an_idle_gpu_and_the_probe_s_cost(run, way):
    program = """
        start()
        assert finding(5) == ("idle", "idle")
        began = time.perf_counter()
        for _ in range(200):
            hvdsafe.cuda_synchronize(5)
        print(f"idle probe by {sys.argv[2]}: {(time.perf_counter() - began) / 200 * 1e6:.0f} us")
    """
    run(program, way)


@both_ways
@pytest.mark.parametrize(("non_blocking", "compute"), [(0, "pending"), (1, "idle")])
def test_a_kernel_of_three_seconds(run, way, non_blocking, compute):
    program = f"""
        assert start().launch(3000, {non_blocking}) == 0
        state, compute = finding(1)
        print(f"by {{sys.argv[2]}}, non-blocking={non_blocking}: {{state}}, compute stream {{compute}}")
        # A synchronize may hold a lock that delays the other probe, so only events must tell the streams apart.
        assert state == "pending" and (compute == "{compute}" or sys.argv[2] == "synchronize")
        assert finding(10) == ("idle", "idle")
    """
    run(program, way)


@both_ways
def test_an_illegal_address_is_sticky(run, way):
    program = """
        start().launch_illegal_address()
        for _ in range(2):
            (found,) = probe.run(10)
            assert (found["state"], found["error"]) == ("fault", "CUDA_ERROR_ILLEGAL_ADDRESS"), found
    """
    run(program, way)


def test_pytorch_s_work_is_seen(run):
    pytest.importorskip("torch")
    run("""
        import torch
        torch.ones(1, device="cuda")
        torch.cuda._sleep(4_000_000_000)
        assert finding(0.7) == ("pending", "pending") and finding(20) == ("idle", "idle")
    """)


def test_nvml_finds_the_same_gpu(run):
    pytest.importorskip("pynvml")
    sample = run("""
        import uuid, pynvml
        from hvdsafe.gpu.nvml import Gpu
        start()
        pynvml.nvmlInit()
        raw = ctypes.create_string_buffer(16)
        assert ctypes.CDLL("libcuda.so.1").cuDeviceGetUuid(raw, 0) == 0
        print(json.dumps({**Gpu(*probe.pci_bus_ids(5)).sample(), "by_cuda": str(uuid.UUID(bytes=raw.raw))}))
    """)
    assert json.loads(sample)["uuid"].endswith(json.loads(sample)["by_cuda"])


@both_ways
def test_a_full_launch_queue_cannot_hang_the_probe(run, way):
    program = """
        kernels = start()
        kernels.launch(3000, 1)
        filling = threading.Thread(target=lambda: [kernels.launch(0, 1) for _ in range(5000)])
        filling.start()
        filling.join(0.5)
        state, _ = finding(1)
        print(f"full launch queue, by {sys.argv[2]}: {state}")
        assert state in ("pending", "blocked")
    """
    run(program, way)


@both_ways
def test_under_continuous_launches(run, way):
    program = """
        kernels, end = start(), time.monotonic() + 3
        def train():
            while time.monotonic() < end:
                kernels.launch(5, 1)
                time.sleep(0.004)
        threading.Thread(target=train).start()
        began = time.monotonic()
        assert finding(20)[0] == "idle"
        print(f"under continuous launches, by {sys.argv[2]}: {time.monotonic() - began:.3f} s")
    """
    run(program, way)


@both_ways
@pytest.mark.parametrize("mode", [0, 1], ids=["global", "thread-local"])
def test_what_breaks_a_graph_capture(run, way, mode):
    program = f"""
        kernels = start()
        assert kernels.begin_capture({mode}) == 0 and kernels.launch(0, 1) == 0
        assert probe.pci_bus_ids(5) and kernels.end_capture() == 0  # all that is done to a healthy job
        kernels.begin_capture({mode})
        (found,) = probe.run(2)
        assert found["state"] != "fault"
        print("probe by", sys.argv[2], "in a capture:", found["error"] or "ok", "; it ends with", kernels.end_capture())
    """
    run(program, way)


def test_time_from_sigkill_to_a_free_gpu(command):
    program = command("start().launch(8000, 0); print('launched', flush=True); time.sleep(8)")
    with subprocess.Popen(program, cwd=HERE.parents[1], stdout=subprocess.PIPE) as child:
        assert child.stdout.readline() == b"launched\n"
        began = time.monotonic()
        child.kill()
        assert child.wait(30) == -9
    print(f"from SIGKILL to the end of the process: {time.monotonic() - began:.2f} s")
