import os
from unittest import mock

import pytest

from hvdsafe.launchers import launcher

OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2", "PMIX_NAMESPACE": "prterun-a-71@1"}
GLOO = {"HOROVOD_RANK": "0", "HOROVOD_SIZE": "2", "HOROVOD_GLOO_RENDEZVOUS_PORT": "4100"}
SRUN = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}
TORCHRUN = {"RANK": "3", "WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": "none", "MASTER_PORT": "29500"}


def key(*environments):
    with mock.patch.dict(os.environ, {name: value for each in environments for name, value in each.items()}, True):
        return launcher.launch_key()


@pytest.mark.parametrize("launch", [OPEN_MPI, GLOO, TORCHRUN])
@pytest.mark.parametrize(
    ("first_host", "other_host"),
    [
        ({"SLURM_JOB_ID": "7"}, SRUN),
        ({"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"}, {}),
        ({"JOB_ID": "7"}, {}),
        ({"PBS_JOBID": "7.a"}, {}),
        ({"HVDSAFE_ATTEMPT": "2"}, {}),
    ],
)
def test_hosts_have_one_key_whatever_surrounds_the_launcher(launch, first_host, other_host):
    assert key(first_host, launch) == key(other_host, launch)


@pytest.mark.parametrize(
    ("launch", "change"),
    [
        (OPEN_MPI, {"PMIX_NAMESPACE": "prterun-a-72@1"}),
        (OPEN_MPI, {"OMPI_MCA_orte_precondition_transports": "1f-2e"}),
        (GLOO, {"HOROVOD_GLOO_RENDEZVOUS_PORT": "4101"}),
        (GLOO, {"HOROVOD_GLOO_RENDEZVOUS_ADDR": "192.0.2.2"}),
        (TORCHRUN, {"TORCHELASTIC_RESTART_COUNT": "1"}),
        ({**TORCHRUN, "GROUP_WORLD_SIZE": "1"}, {"TORCHELASTIC_ERROR_FILE": "/tmp/a/attempt_0/3/error.json"}),
        ({"RANK": "0", "WORLD_SIZE": "2"}, {"MASTER_PORT": "29501"}),
        (SRUN, {"SLURM_JOB_ID": "8"}),
        (SRUN, {"SLURM_STEP_ID": "1"}),
        (SRUN, {"SLURM_RESTART_COUNT": "1"}),
    ],
)
def test_launches_have_different_keys(launch, change):
    assert key(launch) != key(launch, change)


@pytest.mark.parametrize(
    ("environments", "expected"),
    [
        ((SRUN, TORCHRUN), (3, 4)),
        ((OPEN_MPI, TORCHRUN), (3, 4)),
        ((SRUN, {"RANK": "1", "WORLD_SIZE": "8"}), (0, 2)),
        (({"RANK": "1", "WORLD_SIZE": "8"},), (1, 8)),
        (({"RANK": "top", "WORLD_SIZE": "8"},), (0, 1)),
    ],
)
def test_the_innermost_launcher_gives_the_rank(environments, expected):
    with mock.patch.dict(os.environ, {name: value for each in environments for name, value in each.items()}, True):
        assert launcher.rank_and_size() == expected


@pytest.mark.parametrize(("launch", "expected"), [(TORCHRUN, [2, 3]), ({"RANK": "3", **SRUN}, [])])
def test_the_ranks_that_share_a_torchrun(launch, expected):
    with mock.patch.dict(os.environ, {**launch, "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, True):
        assert list(launcher.summarized_ranks()) == expected
