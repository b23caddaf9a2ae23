"""DistributedDataParallel under torchrun on real GPUs. NCCL needs a GPU for each rank, and Gloo can share one."""

import os

import pytest

from tests.jobs.harness import LIMIT, ROOT, assert_ended, assert_survived, victim

on_gpus = pytest.mark.parametrize(("backend", "ranks"), [("gloo", 2), ("nccl", 1), ("nccl", 2)])


@pytest.fixture
def run(jobs, kernels):
    torch = pytest.importorskip("torch")

    def run(backend, ranks, kernel_seconds):
        if backend == "nccl" and torch.cuda.device_count() < ranks:
            pytest.skip("needs a GPU for each rank")
        env = {"PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])}
        program = ("-m", "hvdsafe", "run", *victim("real_gpu.trains_with_ddp", kernels, backend, kernel_seconds))
        with jobs.launch(*program, on="distributed", ranks=ranks, env=env, timeout=3) as job:
            outcome = job.finish(LIMIT, grace=30)
        print(outcome.log)
        return outcome

    return run


@on_gpus
def test_a_healthy_job(run, jobs, backend, ranks):
    assert_survived(run(backend, ranks, kernel_seconds=0), jobs)


@on_gpus
def test_an_overlong_kernel(run, backend, ranks):
    assert_ended(run(backend, ranks, kernel_seconds=15), "gpu_hang", [ranks - 1], status=1)
