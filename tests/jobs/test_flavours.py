"""PyTorch, and Gloo in place of MPI."""

import importlib.util

import pytest

from hvdsafe.drill.launch import beside_python
from tests.jobs.harness import assert_ended, assert_survived

HAS_TORCH = importlib.util.find_spec("torch") is not None
GLOO = [beside_python("horovodrun"), "--gloo", "-np", "2"]
needs_torch = [pytest.mark.portable, pytest.mark.skipif(not HAS_TORCH, reason="PyTorch is in `make test-mpich`")]
flavours = pytest.mark.parametrize(
    ("framework", "launcher"),
    [pytest.param("torch", None, id="torch", marks=needs_torch), pytest.param("tensorflow", GLOO, id="gloo")],
)


@flavours
def test_a_hang(jobs, framework, launcher):
    script = "hvdsafe.init(); train(); block_for_ever() if rank == 1 else train()"
    outcome = jobs.run(script, framework=framework, launcher=launcher)
    report = assert_ended(outcome, "stuck", [1], status=1 if launcher else 75, frame="block_for_ever")
    assert "rank 0 has waited" in report["others"] and "allreduce" in report["others"]


@flavours
def test_a_crash(jobs, framework, launcher):
    script = "hvdsafe.init(); train(); read_a_null_pointer() if rank == 0 else train()"
    outcome = jobs.run(script, framework=framework, launcher=launcher, timeout="1h")
    assert_ended(outcome, "crash", [0], status=(1,) if launcher else (11, 139), frame="read_a_null_pointer")


def test_uneven_data_and_barriers_under_gloo(jobs):
    script = """
        second = hvd.ProcessSet([1])
        hvdsafe.init(process_sets=[second])
        loop = hvdsafe.iterate(range(2 + 3 * rank), until="longest")
        assert [loop.weight() for _ in loop] == [1, 1] + [2 * rank] * 3
        assert loop.epoch.batches == {0: 2, 1: 5}
        for index in loop:
            train(1)
            if rank == 0 and index == 1:
                break
        assert loop.epoch.stopped_by == (0,)
        if rank == 1:
            assert hvdsafe.agree(False, process_set=second).out_of_data == (1,)
        hvdsafe.barrier("end", timeout=60)
        assert "mpi4py.MPI" not in sys.modules
    """
    assert_survived(jobs.run(script, launcher=GLOO), jobs)


DATA_LOADER = """
    hvdsafe.init()

    class Examples(torch.utils.data.Dataset):
        def __len__(self):
            return 8 + 12 * rank

        def __getitem__(self, index):
            if HANGS and (rank, index) == (0, 5):
                block_for_ever()
            return torch.ones(2)

    model = torch.nn.Linear(2, 1)
    hvd.broadcast_parameters(model.state_dict(), 0)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model.named_parameters())
    loader = torch.utils.data.DataLoader(Examples(), 4, num_workers=2)
    loop = hvdsafe.iterate(loader, until="longest", filler=torch.ones(1, 2))
    for epoch in range(2):
        for batch in loop:
            optimizer.zero_grad()
            (loop.weight(len(batch)) * model(batch).mean()).backward()
            optimizer.step()
        assert loop.epoch.batches == {0: 2, 1: 5}
"""


@pytest.mark.parametrize("hangs", [pytest.param(hangs, marks=needs_torch) for hangs in (False, True)])
def test_a_data_loader_with_workers(jobs, hangs):
    outcome = jobs.run(f"HANGS = {hangs}\n", DATA_LOADER, framework="torch")
    assert_ended(outcome, "input_stall", [0]) if hangs else assert_survived(outcome, jobs)
