"""The NVML process on the simulated library. This process plays the rank."""

import json
import os
from unittest import mock

import psutil
import pytest

from hvdsafe.gpu import nvml_client
from hvdsafe.model import messages
from tests.jobs.harness import wait_until
from tests.simulator import build

FIRST, SECOND = "0000:01:00.0", "0000:02:00.0"
STRANGER = 4242424


def sampled(driver, *lists_of_gpus, troubled="", **gpu):
    """A sample for each list of the rank's GPUs."""
    env = {f"SIMULATED_{name.upper()}": str(value) for name, value in {"rank": os.getpid(), **gpu}.items()}
    with mock.patch.dict(os.environ, env, LD_LIBRARY_PATH=str(driver)):
        connection = nvml_client.connect(os.urandom(4).hex(), "")
    with connection:
        return [ask(connection, gpus, troubled) for gpus in lists_of_gpus]


def ask(connection, gpus, troubled=""):
    connection.settimeout(60)
    question = messages.AskGpu(os.getpid(), tuple(gpus), troubled, False)
    connection.sendall(json.dumps(messages.pack(question)).encode() + b"\n")
    with connection.makefile() as answers:
        return messages.unpack(json.loads(answers.readline())).sample


def test_one_process_serves_all_monitors_of_a_launch_and_ends_with_the_last(new_driver, monkeypatch):
    def servers():
        found = psutil.process_iter(["cmdline", "environ"])
        return [
            one
            for one in found
            if "hvdsafe.gpu.nvml" in (one.info["cmdline"] or ()) and "LAUNCH" in (one.info["environ"] or ())
        ]

    monkeypatch.setenv("LD_LIBRARY_PATH", str(new_driver))
    monkeypatch.setenv("LAUNCH", os.urandom(4).hex())
    first, second = (nvml_client.connect(os.environ["LAUNCH"], "") for _ in range(2))
    with second:
        with first:
            assert ask(first, [FIRST]).pci == FIRST
        assert ask(second, [SECOND]).pci == SECOND
        assert len(servers()) == 1
    wait_until(lambda: not servers(), servers)


def owners(sample):
    return [(holder.mib, holder.is_own) for holder in sample.holders]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_holders_with_every_version_of_the_call(tmp_path, version):
    (sample,) = sampled(build.drivers(tmp_path, f"-DPROCESSES_VERSION={version}"), [SECOND])
    assert [(holder.pid, holder.mib, holder.is_own) for holder in sample.holders] == [
        (STRANGER, 9000, False),
        (os.getpid(), 7000, True),
    ]


def test_in_a_container_the_rank_s_memory_is_no_stranger_s(new_driver):
    assert owners(*sampled(new_driver, [SECOND], host_pids=1, alone=1)) == [(7000, True)]
    assert owners(*sampled(new_driver, [SECOND], host_pids=1)) == [(9000, None), (7000, None)]


def test_a_gpu_that_is_opened_later_is_found(new_driver):
    before, after = sampled(new_driver, [FIRST], [FIRST, SECOND])
    assert (before.pci, after.pci, after.one_of) == (FIRST, SECOND, None)


def test_the_gpu_in_trouble_comes_before_the_one_with_most_memory(new_driver):
    assert sampled(new_driver, [FIRST, SECOND], troubled=FIRST)[0].pci == FIRST


def test_no_gpu_is_named_on_a_guess(new_driver):
    assert sampled(new_driver, [FIRST, SECOND], mig=1)[0].one_of == 2


def test_a_flood_of_one_xid_hides_no_other(new_driver):
    (sample,) = sampled(new_driver, [SECOND], xid="13 " * 100 + "79")
    assert [xid for xid, _ in sample.xids] == [13, 79]
