import pytest

from tests.jobs.harness import victim


@pytest.fixture
def start(jobs):
    """Starts a function of victims/distributed.py under torchrun and, unless it is `bare`, under `hvdsafe run`."""

    def start(name, *arguments, bare=False, **settings):
        command = [] if bare else ["-m", "hvdsafe", "run"]
        return jobs.launch(*command, *victim(f"distributed.{name}", *arguments), on="distributed", **settings)

    return start
