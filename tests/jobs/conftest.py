import pytest

from tests.jobs.harness import Jobs
from tests.standins import build


@pytest.fixture
def jobs(tmp_path):
    return Jobs(tmp_path)


@pytest.fixture(scope="session")
def no_ptrace(tmp_path_factory):
    return str(build.no_ptrace(tmp_path_factory.mktemp("no-ptrace")))
