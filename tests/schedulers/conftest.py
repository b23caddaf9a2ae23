from functools import partial

import pytest

from tests.schedulers.grid_engine import GridEngine
from tests.schedulers.machine import PACKAGES, Machine
from tests.schedulers.slurm import Slurm


@pytest.fixture(params=["slurm", "sge"])
def cluster(request, tmp_path_factory):
    """Each test has its own, so that none can inherit a process or a drained node."""
    assert PACKAGES.exists(), "The schedulers' packages are missing. Run these tests with `make test-schedulers`."
    with Machine(tmp_path_factory.mktemp(request.param)) as machine:
        yield {"slurm": Slurm, "renamed": partial(Slurm, suffix="-eth"), "sge": GridEngine}[request.param](machine)
