"""The jobs of docs/kubernetes.md: their schemas, and their commands in pods that share no folder."""

import json
import os
import re
import shutil

import pytest
import yaml

from tests.jobs.harness import LIMIT, ROOT, wait_until
from tests.jobs.hosts import NETWORK
from tests.schedulers.batch_job import recipe
from tests.schedulers.pods import Pod, address_of
from tests.stacks.versions import HOROVOD, TORCH

# Stands in for `kubectl exec`, which gives a command the container's variables and none of the caller's.
EXEC = """#!/bin/sh
pod={folder}/on-$1; shift
echo "$*" | tr '\\n' ' ' > $pod/command
echo > $pod/commands
"""


def problems(value, kind, models, path=""):
    """Compares a value with the type that the operator's OpenAPI schema gives it."""
    items = re.fullmatch(r"(?i)(list)\[(.*)\]|(dict)[\[(]str, (.*)[\])]", kind)
    if items:
        pairs = enumerate(value) if items[1] else value.items()
        return [text for key, item in pairs for text in problems(item, items[2] or items[4], models, f"{path}/{key}")]
    if kind in ("str", "int", "bool"):
        return [] if type(value).__name__ == kind else [f"{path} is no {kind}"]
    model = getattr(models, kind)
    names = {key: name for name, key in model.attribute_map.items()}
    found = [f"{path}/{key} is unknown" for key in value.keys() - names.keys()]
    for key in value.keys() & names.keys():
        found += problems(value[key], model.openapi_types[names[key]], models, f"{path}/{key}")
    model(**{names[key]: value[key] for key in value.keys() & names.keys()})  # raises for a missing field
    return found


@pytest.mark.parametrize("kind", ["PyTorchJob", "MPIJob"])
def test_the_job_fits_its_schema(kind):
    models = pytest.importorskip("kubeflow.training.models")
    assert problems(yaml.safe_load(recipe(kind)), f"KubeflowOrgV1{kind}", models) == []
    misspelt = yaml.safe_load(recipe(kind).replace("fieldRef", "fieldref"))
    assert problems(misspelt, f"KubeflowOrgV1{kind}", models)


@pytest.mark.skipif(not TORCH, reason="this environment has no PyTorch")
def test_a_pytorchjob_starts_again_after_a_hang(hosts):
    replicas = yaml.safe_load(recipe("PyTorchJob"))["spec"]["pytorchReplicaSpecs"]
    of_operator = {"PET_MASTER_ADDR": address_of("a"), "PET_MASTER_PORT": "23456", "PET_NNODES": "2"}
    variables = {**of_operator, "PET_NPROC_PER_NODE": "1", "GLOO_SOCKET_IFNAME": "eth0", "HVDSAFE_TIMEOUT": "5"}
    master = Pod(hosts, "a", replicas["Master"], {**variables, "PET_NODE_RANK": "0"})
    worker = Pod(hosts, "b", replicas["Worker"], {**variables, "PET_NODE_RANK": "1"})
    program = (ROOT / "tests/victims/trainers.py").read_text().replace('["hugging_face"]', '["fsdp2"]')
    (worker.folder / "hang").touch()
    with master, worker:
        for pod in (master, worker):
            (pod.folder / "train.py").write_text(program)
            pod.start()
        assert [pod.process.wait(LIMIT) for pod in (master, worker)] == [1, 1], master.log + worker.log
        for pod in (master, worker):
            message = pod.termination_log.read_text()
            assert message.startswith("hvdsafe: ending the job. Rank 1 is stuck."), message + master.log
            assert "host node-b," in message and "in hang_if_due (optimizer step 25" in message, message
            pod.start()
        assert [pod.process.wait(LIMIT) for pod in (master, worker)] == [0, 0], master.log + worker.log
    assert "result:" in master.log and master.termination_log.read_text() == ""


@pytest.mark.skipif(not HOROVOD, reason="this environment has no Horovod")
@pytest.mark.parametrize(("hang", "status"), [("hang-once", 0), ("hang", 75)])
def test_an_mpijob_starts_again_after_a_hang(hosts, hang, status):
    replicas = yaml.safe_load(recipe("MPIJob"))["spec"]["mpiReplicaSpecs"]
    variables = {
        "HVDSAFE_TIMEOUT": "5", "HVDSAFE_NOTIFY_COMMAND": "cat >> told", "PYTHONPATH": str(ROOT / "tests/victims"),
        "VICTIM_RUNS_ON": "tensorflow", "VICTIM_PAUSE": "1", "OMPI_MCA_btl_tcp_if_include": f"{NETWORK}.0/24",
    }  # fmt: skip
    agent, host_file = hosts.folder / "exec", hosts.folder / "hostfile"
    host_file.write_text("a slots=1\nb slots=1\n")
    of_operator = {
        "PRTE_MCA_plm_ssh_agent": str(agent), "PRTE_MCA_prte_default_hostfile": str(host_file),
        "PRTE_MCA_plm_ssh_no_tree_spawn": "1", "PRTE_MCA_prte_if_include": f"{NETWORK}.0/24",
    }  # fmt: skip
    launcher = Pod(hosts, "login", replicas["Launcher"], {**variables, **of_operator})
    first, second = (Pod(hosts, name, replicas["Worker"], variables) for name in "ab")
    (second.folder / hang).touch()
    with first, second, launcher:
        for pod in (first, second, launcher):
            shutil.copy(ROOT / "tests/schedulers/train.py", pod.folder)
        for pod in (first, second):
            os.mkfifo(pod.folder / "commands")
            pod.start(["sh", "-c", "while read _; do sh command & done <> commands"])
        agent.write_text(EXEC.format(folder=hosts.folder))
        agent.chmod(0o755)
        launcher.start()
        wait_until(lambda: launcher.log.count("ready") >= 4 or launcher.process.poll(), lambda: launcher.log)
        if not status:
            (first.folder / "stop").touch()
        assert launcher.process.wait(LIMIT) == status, launcher.log
        wait_until(lambda: first.processes() + second.processes() == ["sh"] * 2, lambda: launcher.log)
    assert launcher.log.count("rank 1 of 2, host node-b,") == (3 if status else 1), launcher.log
    told = [json.loads(line)["event"] for line in (launcher.folder / "told").read_text().splitlines()]
    assert told == (["restart", "restart", "give_up"] if status else ["restart"])
    assert ("Rank 1 is stuck" in launcher.termination_log.read_text()) == bool(status)
