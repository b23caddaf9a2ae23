"""Network namespaces as hosts, on a bridge that leads nowhere else. mpirun runs on a host of its own."""

import secrets
import subprocess
import sys

from hvdsafe.drill.launch import beside_python

NETWORK = "192.0.2"
NAMES = ("login", "a", "b", "c")

# Stands in for ssh. A host's own name resolves to loopback, and each has a report folder that only it can see.
AGENT = """#!/bin/sh
host=$1; shift
exec ip netns exec {prefix}$host unshare --uts --mount sh -c "hostname $host
    mount --bind {folder}/hosts-$host /etc/hosts; mount --bind {folder}/on-$host {folder}/reports; $*"
"""

# Stands in for `srun --kill-on-bad-exit`: one torchrun with one rank on each of two hosts. A torchrun whose ranks have
# all finished would wait five minutes for one that has failed.
TWO_TORCHRUNS = """#!/bin/sh
torchrun="exec env GLOO_SOCKET_IFNAME=eth0 {python} -m torch.distributed.run --nnodes=2 --monitor_interval=0.1"
torchrun="$torchrun --master_addr={network}.2 --no_python"
{agent} a $torchrun --node_rank=0 "$@" & first=$!
{agent} b $torchrun --node_rank=1 "$@"; second=$?
for tick in $(seq 100); do [ $second = 0 ] || ! kill -0 $first 2>/dev/null || sleep 0.1; done
[ $second = 0 ] || kill -KILL $first 2>/dev/null
wait $first && exit $second
"""


def ip(*words):
    subprocess.run(["ip", *words], check=True, timeout=30, capture_output=True)


class Hosts:
    def __init__(self, folder):
        self.folder, self._prefix, self._made = folder, f"hvdsafe{secrets.token_hex(3)}", []

    def create(self):
        switch = self._namespace("switch")
        ip("-n", switch, "link", "add", "bridge", "up", "type", "bridge")
        (self.folder / "reports").mkdir()
        for number, name in enumerate(NAMES, 1):
            host = self._namespace(name)
            ip("-n", host, "link", "set", "lo", "up")
            # As with Docker, every host first has an interface with the same address.
            ip("-n", host, "link", "add", "docker0", "up", "type", "veth", "peer", "name", "container")
            ip("-n", host, "link", "set", "container", "up")
            ip("-n", host, "address", "add", "198.51.100.1/24", "dev", "docker0")
            ip("-n", host, "link", "add", "eth0", "up", "type", "veth", "peer", "name", f"to-{name}", "netns", switch)
            ip("-n", host, "address", "add", f"{NETWORK}.{number}/24", "dev", "eth0")
            ip("-n", switch, "link", "set", f"to-{name}", "up", "master", "bridge")
            lines = [
                f"{'127.0.1.1' if other == name else f'{NETWORK}.{n}'} {other}" for n, other in enumerate(NAMES, 1)
            ]
            (self.folder / f"hosts-{name}").write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))
            (self.folder / f"on-{name}").mkdir()
        self._agent = self.folder / "agent"
        self._agent.write_text(AGENT.format(prefix=self._prefix, folder=self.folder))
        self._agent.chmod(0o755)

    def _namespace(self, name):
        ip("netns", "add", self._prefix + name)
        self._made.append(self._prefix + name)
        return self._made[-1]

    def namespace_of(self, host):
        return self._prefix + host

    def remove(self):
        for namespace in self._made:
            ip("netns", "delete", namespace)

    def launcher(self, places="-H a,b,c"):
        settings = f"--prtemca plm_ssh_agent {self._agent} --prtemca plm_ssh_no_tree_spawn 1"
        networks = f"--prtemca prte_if_include {NETWORK}.0/24 --mca btl_tcp_if_include {NETWORK}.0/24"
        return [
            str(self._agent),
            "login",
            "exec",
            beside_python("mpirun"),
            *f"{settings} {networks} --bind-to none {places}".split(),
        ]

    def torchruns(self):
        script = self.folder / "two-hosts"
        script.write_text(TWO_TORCHRUNS.format(python=sys.executable, network=NETWORK, agent=self._agent))
        script.chmod(0o755)
        return [str(script)]

    def drop(self, host, match=""):
        """Drops the packets that match, on their way in and out of the host."""
        chains = "".join(
            f"chain {hook} {{ type filter hook {hook} priority 0; {side} eth0 {match} drop; }}\n"
            for hook, side in (("input", "iifname"), ("output", "oifname"))
        )
        command = ["ip", "netns", "exec", self._prefix + host, "nft", "-f", "-"]
        subprocess.run(command, input=f"table inet faults {{\n{chains}}}\n", text=True, check=True, timeout=30)

    def heal(self, host):
        ip("netns", "exec", self._prefix + host, "nft", "flush", "ruleset")
