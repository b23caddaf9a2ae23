import os
import shutil
import subprocess

import pytest

from tests.jobs.harness import LIMIT, Jobs
from tests.jobs.hosts import Hosts
from tests.jobs.surroundings import environment
from tests.simulator import build as simulator
from tests.standins import build


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path, tmp_path_factory):
    for name in [name for name in os.environ if name.startswith("HVDSAFE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "2")
    # A killed mpirun leaves its folder ompi.PID, and a later one with the same process id then fails to start.
    monkeypatch.setenv("PRTE_MCA_prte_tmpdir_base", str(tmp_path_factory.mktemp("mpirun")))


@pytest.fixture(scope="session")
def new_driver(tmp_path_factory):
    return simulator.drivers(tmp_path_factory.mktemp("new-driver"))


@pytest.fixture(scope="session")
def old_driver(tmp_path_factory):
    return simulator.drivers(tmp_path_factory.mktemp("old-driver"), "-DOLD_DRIVER")


@pytest.fixture(scope="session")
def no_ptrace(tmp_path_factory):
    return str(build.no_ptrace(tmp_path_factory.mktemp("no-ptrace")))


@pytest.fixture(scope="session")
def surroundings(tmp_path_factory):
    with environment(tmp_path_factory.mktemp("surroundings")) as variables:
        yield variables


@pytest.fixture
def gpus(tmp_path_factory):
    """The variables with which a framework's GPU build finds the simulator."""
    return simulator.environment(tmp_path_factory.mktemp("gpus"))


@pytest.fixture
def jobs(tmp_path):
    return Jobs(tmp_path)


@pytest.fixture
def hosts(tmp_path):
    if os.geteuid() != 0 or not all(map(shutil.which, ("ip", "nft", "unshare"))):
        pytest.skip("needs root, iproute2 and nftables")
    made = Hosts(tmp_path)
    try:
        try:
            made.create()
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr}")
        yield made
    finally:
        made.remove()


@pytest.fixture
def run(start):
    """Runs a job to its end, for the tests that have a fixture `start`."""

    def run(*arguments, **settings):
        with start(*arguments, **settings) as job:
            return job.finish(LIMIT)

    return run
