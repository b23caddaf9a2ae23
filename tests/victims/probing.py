"""Checks of the probe's real ctypes path, each for a fresh process with the simulated driver."""

import concurrent.futures
import ctypes
import threading
import time
from pathlib import Path

import pytest
from common import main

import hvdsafe
from hvdsafe.gpu.probe import probe

OUT_OF_MEMORY_CODE, ILLEGAL_ADDRESS_CODE = 2, 700


def load(*devices):
    cuda = ctypes.CDLL("libcuda.so.1")
    if devices:
        cuda.cuInit(0)
    for device in devices:
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), device)
    return cuda, lambda name: ctypes.c_int.in_dll(cuda, "simulated_" + name).value


def states(seconds=5, stream=None):
    return [(found.device, found.state.value, found.compute.value) for found in probe.run(seconds, stream)]


def nothing_is_loaded_initialised_or_created():
    hvdsafe.cuda_synchronize(1)
    assert "libcuda" not in Path("/proc/self/maps").read_text()
    cuda, count = load()
    assert states() == [] and count("inits") == 0
    cuda.cuInit(0)
    assert states() == [] and count("contexts_created") == 0


def one_active_device_of_two():
    cuda, count = load(1)
    assert states() == [(1, "idle", "idle")] and probe.pci_bus_ids(5) == ["0000:02:00.0"]
    assert (cuda.simulated_references(0), cuda.simulated_references(1), count("contexts_created")) == (0, 1, 1)


def work_on_either_stream():
    cuda, _ = load(0, 1)
    cuda.simulate_kernel(0, True, 60_000)
    cuda.simulate_kernel(1, False, 60_000)
    assert states(1, probe.wait_for_default_stream) == [(0, "pending", "pending"), (1, "pending", "idle")]


def a_wait_that_timed_out_does_not_stand_in_for_the_next():
    cuda, _ = load(0)
    cuda.simulate_kernel(0, False, 1000)
    with pytest.raises(hvdsafe.CudaTimeout, match="device 0"):
        hvdsafe.cuda_synchronize(0.01)
    began = time.monotonic()
    cuda.simulate_kernel(0, False, 1500)
    hvdsafe.cuda_synchronize("1m")
    assert time.monotonic() - began >= 1.5


def sticky_and_harmless_errors():
    cuda, _ = load(0, 1)
    cuda.simulate_error(0, ILLEGAL_ADDRESS_CODE)
    cuda.simulate_error(1, OUT_OF_MEMORY_CODE)
    assert [state for _, state, _ in states()] == ["fault", "error"]
    with pytest.raises(hvdsafe.CudaError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        hvdsafe.cuda_synchronize()


def a_call_that_blocks_is_no_pending_work():
    cuda, _ = load(0, 1)
    cuda.simulate_kernel(1, False, 60_000)
    cuda.simulate_blocking(b"cuEventDestroy")
    assert states(1, probe.wait_for_default_stream) == [(0, "idle", "idle"), (1, "pending", "idle")]
    cuda.simulate_kernel(0, False, 60_000)
    assert states(0.1)[0][1] != "idle"  # the wait that is still cleaning up knows nothing of this


def two_threads_synchronize_at_once():
    def work(_):
        cuda.simulate_kernel(0, False, 10)
        hvdsafe.cuda_synchronize("1m")

    cuda, _ = load(0)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(60))) == [None] * 60


def a_wedged_driver_costs_one_thread():
    cuda, _ = load(0)
    cuda.simulate_blocking(b"cu")
    assert all(states(0.02)[0][1] in ("pending", "blocked") for _ in range(30))
    assert sum("context" in thread.name for thread in threading.enumerate()) == 1


main()
