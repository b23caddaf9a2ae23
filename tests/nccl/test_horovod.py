"""Horovod's own NCCL ops on the simulator, with three ranks under mpirun."""

import pytest

from tests.jobs.harness import assert_ended, assert_survived, killed_by
from tests.simulator import build

each_way = pytest.mark.parametrize("way", ["torch", "function", "session"])


@pytest.fixture
def run(jobs, tmp_path_factory):
    def run(way, event):
        gpus = build.environment(tmp_path_factory.mktemp("gpus"), for_tensorflow=way != "torch")
        return jobs.run("horovod_nccl.trains", way, event, 1, ranks=3, env={**gpus, "VICTIM_PAUSE": "12"}, timeout=4)

    return run


@each_way
@pytest.mark.parametrize("event", ["nothing", "backlog"])
def test_a_healthy_job(run, jobs, way, event):
    assert_survived(run(way, event), jobs)


@each_way
@pytest.mark.parametrize(
    ("event", "cause", "culprits"),
    [
        ("hung_kernel", "gpu_hang", [1]),
        ("stuck", "stuck", [1]),
        ("other_name", "mismatch", [1]),
        ("silent_network", "network", []),
        ("network_error", "network", []),  # Horovod does not ask NCCL for it, so it is as silent
    ],
)
def test_a_fault(run, way, event, cause, culprits):
    assert_ended(run(way, event), cause, culprits)


@pytest.mark.parametrize("way", ["torch", "function"])
def test_a_hung_loader(run, way):
    assert_ended(run(way, "loader"), "input_stall", [1])


@each_way
def test_a_lost_gpu(run, way):
    assert "lost to the driver" in assert_ended(run(way, "lost_gpu"), "gpu_error", [1], (75, *killed_by(6)))["next"]
