"""A machine for a cluster: its own network, processes and host names, and the schedulers' packages over /usr."""

import contextlib
import os
import subprocess
import sys

import psutil

from hvdsafe.util.processes import kill_all
from tests.jobs.harness import ROOT

PACKAGES = ROOT / ".venv-schedulers"
HOSTS = ("a", "b", "c")

# This shell is process 1, so the kernel ends the cluster with it, even if the tests are killed.
BOOT = f"""
set -e
mount -t overlay overlay -o lowerdir="$1/usr:/usr" /usr
mount --bind hosts /etc/hosts
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
hostname {HOSTS[0]}
ip link set lo up
ip link add eth0 up type veth peer name nowhere
ip link set nowhere up
for address in $2; do ip address add "$address/24" dev eth0; done
echo up
read -r _
"""
AS_HOST = 'hostname "$0"; mount -t tmpfs tmpfs "$TMPDIR"; mount -t tmpfs tmpfs /dev/shm; exec "$@"'


def address_of(host):
    """On an interface that leads nowhere. Grid Engine takes no loopback address for a host."""
    return f"192.0.2.{HOSTS.index(host) + 1}"


class Machine:
    def __init__(self, folder):
        self.folder = folder
        (folder / "tmp").mkdir()
        self.environment = {
            "PATH": f"{os.path.dirname(sys.executable)}:/usr/sbin:/usr/bin",
            "HOME": str(folder),
            "TMPDIR": str(folder / "tmp"),
        }
        self._daemons = []

    def __enter__(self):
        lines = ["127.0.0.1 localhost", *(f"{address_of(host)} {host} {host}-eth" for host in HOSTS)]
        (self.folder / "hosts").write_text("\n".join(lines) + "\n")
        namespaces = ["unshare", "--net", "--uts", "--ipc", "--mount", "--pid", "--fork", "--mount-proc"]
        self._boot = subprocess.Popen(
            [*namespaces, "bash", "-c", BOOT, "boot", PACKAGES, " ".join(map(address_of, HOSTS))],
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        said = self._boot.stdout.readline()
        assert said == "up\n", f"The cluster needs root, namespaces and overlayfs: {said}"
        (self._first,) = psutil.Process(self._boot.pid).children()
        return self

    def __exit__(self, *_):
        kill_all(self.processes())
        for daemon in self._daemons:
            daemon.wait(30)
        self._boot.communicate(timeout=30)

    def _inside(self, words, cwd):
        return ["nsenter", "--all", f"--target={self._first.pid}", f"--wdns={cwd}", *map(str, words)]

    def call(self, *words, cwd=None, env=None):
        command = self._inside(words, cwd or self.folder)
        environment = {**self.environment, **(env or {})}
        return subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60
        )

    def run(self, *words, **settings):
        done = self.call(*words, **settings)
        assert done.returncode == 0, f"{words}: {done.stdout}{done.stderr}\n{self.logs()}"
        return done.stdout

    def start_daemon(self, *words, host=HOSTS[0], env=None):
        on_host = ["unshare", "--uts", "--mount", "sh", "-ec", AS_HOST, host]
        with open(self.folder / f"{words[0]}-{host}.log", "w") as log:
            command = self._inside([*on_host, *words], self.folder)
            environment = {**self.environment, **(env or {})}
            self._daemons.append(
                subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            )

    def logs(self):
        paths = [*self.folder.glob("*.log"), *self.folder.rglob("messages")]
        return "\n".join(f"{path}:\n{path.read_text(errors='replace')[-2000:]}" for path in paths)

    def processes(self):
        """All on this machine but its first."""
        own, found = os.readlink(f"/proc/{self._first.pid}/ns/pid"), set()
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/pid") == own and process.status() != psutil.STATUS_ZOMBIE:
                    found.add(process)
        return found - {self._first}
