"""What test_probe.py runs in child processes: `python -m tests.gpu.cases CASE WAY`."""

import ctypes
import sys
import threading
import time

import pynvml
import pytest
import torch

import hvdsafe
from hvdsafe.adapters import libraries
from hvdsafe.gpu.captures import captures
from hvdsafe.gpu.driver import Driver
from hvdsafe.gpu.nvml import Gpu
from hvdsafe.gpu.probe import probe
from hvdsafe.model.evidence import ContextState

case, way = sys.argv[1:]
if way == "synchronize":  # as on a driver older than CUDA 12.5
    Driver.has_context_events = False


def start():
    """Returns a function that queues a kernel which spins for some seconds."""
    torch.cuda._sleep(1)  # loads the kernel, which would otherwise synchronise later
    torch.cuda.synchronize()
    began, cycles = time.monotonic(), 10**8
    torch.cuda._sleep(cycles)
    torch.cuda.synchronize()
    rate = cycles / (time.monotonic() - began)
    return lambda seconds: torch.cuda._sleep(int(seconds * rate))


def finding(seconds):
    (found,) = probe.run(seconds, probe.wait_for_default_stream)
    return found.state.value, found.compute.value


def creates_no_context():
    cuda = ctypes.CDLL("libcuda.so.1")
    assert probe.run(1) == [] and cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 3
    assert cuda.cuInit(0) == 0 and probe.run(1) == [] and Driver.loaded().active_devices() == {}


def idle_and_busy_streams():
    spin, side = start(), torch.cuda.Stream()
    assert finding(5) == ("idle", "idle")
    began = time.perf_counter()
    for _ in range(200):
        hvdsafe.cuda_synchronize(5)
    print(f"idle probe by {way}: {(time.perf_counter() - began) / 200 * 1e6:.0f} us")

    for stream, expected in ((torch.cuda.default_stream(), "pending"), (side, "idle")):
        with torch.cuda.stream(stream):
            spin(3)
        state, compute = finding(1)
        print(f"by {way}, with a kernel on {stream}: {state}, compute stream {compute}")
        # A synchronize may hold a lock that delays the other probe, so only events must tell the streams apart.
        assert state == "pending" and (compute == expected or way == "synchronize")
        assert finding(10) == ("idle", "idle")

    spin(4)
    filling = threading.Thread(target=lambda: [torch.ones(1, device="cuda") for _ in range(5000)])
    filling.start()
    filling.join(1)
    state, _ = finding(1)
    print(f"full launch queue, by {way}: {state}; the launches {'wait' if filling.is_alive() else 'do not wait'}")
    assert state in ("pending", "blocked")
    filling.join()


def illegal_address_is_sticky():
    start()
    storage = torch._C._construct_storage_from_data_pointer(16, torch.device("cuda", 0), 4)
    threading.Thread(target=torch.empty(0, device="cuda").set_(storage).fill_, args=(1,)).start()
    time.sleep(1)
    for _ in range(2):
        (found,) = probe.run(10)
        assert (found.state, found.error) == (ContextState.FAULT, "CUDA_ERROR_ILLEGAL_ADDRESS"), found


def nvml_tells_work_from_a_kernel_that_spins():
    def sample_after(seconds, act):
        ends_at = time.monotonic() + seconds
        while time.monotonic() < ends_at:
            act()
        sample = gpu.sample()
        print(sample)
        return sample

    spin, matrix = start(), torch.ones(4096, 4096, device="cuda")
    pynvml.nvmlInit()
    gpu = Gpu(*probe.pci_bus_ids(5))
    assert gpu.sample().uuid.endswith(str(torch.cuda.get_device_properties(0).uuid))
    assert sample_after(2.5, lambda: (matrix @ matrix, torch.cuda.synchronize())).finishes_kernels
    assert not sample_after(2.5, lambda: time.sleep(0.1)).finishes_kernels
    spin(5)
    assert not sample_after(2.5, lambda: time.sleep(0.1)).finishes_kernels


def graph_captures():
    def query_beside_captures():
        with probe.beside_captures():
            answers.append(event.query())

    def may_probe():
        with captures.held_off() as is_harmless:
            return is_harmless

    start()
    libraries.follow()
    counter, event, answers = torch.ones(1, device="cuda").add_(1), torch.cuda.Event(), []
    event.record()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):  # all that is done to a healthy job
        counter.add_(1)
        reader = threading.Thread(target=query_beside_captures)
        reader.start()
        reader.join()
        assert probe.pci_bus_ids(5) and answers == [True] and not may_probe()
    assert may_probe()
    # That is why the probe keeps out of captures.
    broken = torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="capture"), torch.cuda.graph(broken):
        (found,) = probe.run(2)
        print(f"probe by {way} in a capture: {found.error or 'no error'}")
    assert found.state is not ContextState.FAULT and may_probe()


def waits_to_be_killed():
    start()(8)
    print("launched", flush=True)
    time.sleep(8)


globals()[case]()
