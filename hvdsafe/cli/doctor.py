"""`hvdsafe doctor`: runs each check under a time limit and prints findings with their remedies."""

from __future__ import annotations

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator

from hvdsafe.cli.checks import HOST_CHECKS, OK, PREFIX, PROBLEM
from hvdsafe.drill.launch import installed_backend
from hvdsafe.errors import UsageError
from hvdsafe.events import delivery, event
from hvdsafe.launchers import launcher, mpich, torchrun
from hvdsafe.options import Options, resolve
from hvdsafe.util import debug
from hvdsafe.util.text import printable

_LIMITS = {"horovod": 120.0, "torch": 120.0}
_LIMIT = 20.0
_IF_IT_FAILS = {
    "horovod": "Check that all ranks started, and that MPI works between the hosts; try `mpirun ... hostname`.",
    "torch": "Check that all ranks started, and that Gloo works between the hosts; set GLOO_SOCKET_IFNAME.",
    "folder": "The file system does not answer. Set HVDSAFE_DIR to another one.",
    "releases": "Check that `pip list` works in this environment.",
    "sensors": "Check that /proc is mounted.",
    "ptrace": "Set HVDSAFE_NATIVE_STACKS=false.",
}


def run_check(name: str, seconds: float) -> Iterator[dict[str, str]]:
    with tempfile.TemporaryFile("a+") as output:
        pmi = mpich.pmi_socket()
        command = [sys.executable, "-m", "hvdsafe.cli.checks", name]
        check = subprocess.Popen(command, stdout=output, stderr=output, pass_fds=[] if pmi is None else [pmi])
        with debug.ignoring(subprocess.TimeoutExpired):
            check.wait(seconds)
        status = check.poll()
        check.kill()
        output.seek(0)
        lines = output.read().splitlines()
    yield from (json.loads(line[len(PREFIX) :]) for line in lines if line.startswith(PREFIX))
    if status != 0:
        failure = f"gave no answer in {seconds:g}s" if status is None else f"failed: {''.join(lines[-1:])}"
        remedy = _IF_IT_FAILS.get(
            name, "The GPU driver may be wedged: try nvidia-smi, and look for Xid errors in dmesg."
        )
        yield {"check": name, "level": PROBLEM, "finding": f"the check {failure}", "remedy": remedy}


def send_test_event(options: Options) -> Iterator[dict[str, str]]:
    receivers = delivery.Receivers.of_this_process(options)
    if not receivers.names:
        raise UsageError("There is nobody to notify. Set HVDSAFE_NOTIFY to a URL, or HVDSAFE_NOTIFY_COMMAND.")
    name, hosts = options.name or "", [socket.gethostname()]
    test = event.make(event.Kind.TEST, "This is a test.", name=name, job="doctor", attempt=1, hosts=hosts)
    failures = delivery.deliver(test, receivers, shows_output=True)
    for name in receivers.names:
        if name in failures:
            finding = f"{name} did not take the test event: {failures[name]}"
            remedy = "Check the option's value, and that this host can reach the receiver within notify_timeout."
            yield {"check": "notify", "level": PROBLEM, "finding": finding, "remedy": remedy}
        else:
            yield {"check": "notify", "level": OK, "finding": f"{name} took the test event", "remedy": ""}


def main(given: argparse.Namespace) -> int:
    options = Options(**resolve({}))
    rank = launcher.rank_and_size()[0]
    if given.notify:
        findings = list(send_test_event(options)) if rank == 0 else []
    else:
        backend = given.backend or ("torch" if torchrun.is_in_use() else installed_backend())
        findings = [
            finding for name in (*HOST_CHECKS, backend) for finding in run_check(name, _LIMITS.get(name, _LIMIT))
        ]
    if given.json:
        print(json.dumps({"rank": rank, "host": socket.gethostname(), "findings": findings}))
    else:
        where = f"rank {rank} on {socket.gethostname()}: " if rank else ""
        lines = []
        for finding in findings:
            if rank == 0 or finding["level"] == PROBLEM:
                lines.append(f"{finding['level']:<8}{finding['check']:<8} {where}{finding['finding']}")
                if finding["level"] != OK:
                    lines += textwrap.wrap(finding["remedy"], 100, initial_indent=" " * 17, subsequent_indent=" " * 17)
        sys.stdout.write("".join(printable(line) + "\n" for line in lines))
    return int(any(finding["level"] == PROBLEM for finding in findings))
