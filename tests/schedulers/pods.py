"""Stands in for the kubelet: each pod has its own network, processes, name, folder and termination log."""

import contextlib
import subprocess
import sys
from pathlib import Path

import psutil

from tests.jobs.hosts import NAMES, NETWORK

# What Kubernetes sets in every pod of a namespace that has a Service named hvdsafe-metrics.
SERVICES = {
    "KUBERNETES_SERVICE_HOST": "192.0.2.200",
    "HVDSAFE_METRICS_SERVICE_HOST": "192.0.2.201",
    "HVDSAFE_METRICS_SERVICE_PORT": "9400",
    "HVDSAFE_METRICS_PORT": "tcp://192.0.2.201:9400",
    "HVDSAFE_METRICS_PORT_9400_TCP_ADDR": "192.0.2.201",
}
START = """
hostname "$0"
mount --bind ../hosts-"$0" /etc/hosts
mount --bind dev /dev
mount -t tmpfs tmpfs /dev/shm
mount --bind . ../work
cd ../work
exec "$@"
"""


def address_of(name):
    return f"{NETWORK}.{NAMES.index(name) + 1}"


class Pod:
    def __init__(self, hosts, name, replica, variables):
        (self.container,) = replica["template"]["spec"]["containers"]
        self.folder, self._namespace, self._name = hosts.folder / f"on-{name}", hosts.namespace_of(name), name
        (hosts.folder / "work").mkdir(exist_ok=True)
        (self.folder / "dev/shm").mkdir(parents=True)
        devices = [f"/dev/{device}" for device in ("null", "zero", "random", "urandom", "fd", "stdout", "stderr")]
        subprocess.run(["cp", "-a", *devices, self.folder / "dev"], check=True, timeout=30)
        self.termination_log = self.folder / "dev/termination-log"
        asks_for_node = [entry["name"] for entry in self.container.get("env", ()) if "nodeName" in str(entry)]
        self.variables = {
            "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin",
            "HOME": str(hosts.folder / "work"),
            "TMPDIR": "/dev/shm",
            **SERVICES,
            **dict.fromkeys(asks_for_node, f"node-{name}"),
            **variables,
        }

    def start(self, command=None):
        """The command is process 1, so the kernel ends all in the pod with it."""
        self.termination_log.write_bytes(b"")
        namespaces = ["unshare", "--uts", "--mount", "--pid", "--kill-child", "--mount-proc"]
        words = ["ip", "netns", "exec", self._namespace, *namespaces, "sh", "-ec", START, self._name]
        with open(self.folder / "log", "a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            command = command or self.container["command"]
            self.process = subprocess.Popen([*words, *command], cwd=self.folder, env=self.variables, **streams)

    def processes(self):
        """The names of those that live, in any part of the pod."""
        names = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                names += [process.name()] if process.status() != psutil.STATUS_ZOMBIE else []
        return names

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait(30)
