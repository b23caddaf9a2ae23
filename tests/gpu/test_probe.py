"""The probe and NVML. Each case has a process. What NVIDIA's documents leave open is printed, not asserted."""

import os
import subprocess
import sys
import time

import pytest

from tests.jobs.harness import ROOT

both_ways = pytest.mark.parametrize("way", ["event", "synchronize"])


@pytest.fixture
def start(card):
    def start(*words):
        command = [sys.executable, "-m", "tests.gpu.cases", *words]
        return subprocess.Popen(command, cwd=ROOT, env={**os.environ, **card}, stdout=subprocess.PIPE, text=True)

    return start


@pytest.fixture
def assert_holds(start):
    def run(*words):
        with start(*words) as child:
            try:
                print(child.communicate(timeout=120)[0], end="")
            finally:
                child.kill()
        assert child.returncode == 0

    return run


@pytest.mark.parametrize("case", ["creates_no_context", "nvml_tells_work_from_a_kernel_that_spins"])
def test_what_needs_no_wait(assert_holds, case):
    assert_holds(case, "event")


@both_ways
@pytest.mark.parametrize("case", ["idle_and_busy_streams", "illegal_address_is_sticky", "graph_captures"])
def test_the_probe(assert_holds, case, way):
    assert_holds(case, way)


def test_time_from_sigkill_to_a_free_gpu(start):
    with start("waits_to_be_killed", "event") as child:
        assert child.stdout.readline() == "launched\n"
        began = time.monotonic()
        child.kill()
        assert child.wait(30) == -9
    print(f"from SIGKILL to the end of the process: {time.monotonic() - began:.2f} s")
