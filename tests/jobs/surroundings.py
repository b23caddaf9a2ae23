"""What the jobs of tests/victims/accompanied.py need around them."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from tests.jobs.store import slow_store
from tests.simulator.build import drivers
from tests.standins import build

OVER_TCP = ["env", "OMPI_MCA_btl=self,tcp", "OMPI_MCA_pml=ob1"]
# MPI's shared memory goes by process ids, which ranks in containers of their own do not share.
AS_PROCESS_1 = ["unshare", "--pid", "--fork", "--mount-proc", *OVER_TCP]


def can_make_containers():
    return subprocess.run([*AS_PROCESS_1, "true"], capture_output=True, timeout=30).returncode == 0


@contextlib.contextmanager
def environment(folder):
    """Gives the variables by which the victims find the stand-ins, the store and the server."""
    command = [sys.executable, Path(__file__).with_name("server.py")]
    with slow_store() as port, subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield {
            "VICTIM_LIBRARY": str(build.preloaded("libwork", folder)),
            "VICTIM_SERVER": server.stdout.readline().decode().strip(),
            "VICTIM_STORE": str(port),
            "LD_LIBRARY_PATH": str(drivers(folder)),
        }


@contextlib.contextmanager
def loaded_cpus():
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    # In sessions of their own, since the kernel may share the CPU out among sessions.
    burners = [subprocess.Popen([sys.executable, "-c", spin], start_new_session=True) for _ in range(os.cpu_count())]
    try:
        yield
    finally:
        for burner in burners:
            burner.kill()
            burner.wait()
