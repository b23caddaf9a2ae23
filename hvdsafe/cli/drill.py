"""`hvdsafe drill`: injects faults into a small job, and checks that each gets the right verdict."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path

from hvdsafe.drill.faults import FAULTS
from hvdsafe.drill.launch import Launch, Outcome, installed_backend, is_torchrun, local_launcher, local_torchrun
from hvdsafe.errors import UsageError
from hvdsafe.util import values
from hvdsafe.util.text import printable

_LIMIT = 300.0  # includes the wait for an allocation and a slow import


def problems_of(name: str, outcome: Outcome) -> list[str]:
    """Returns what is wrong with how a job ended that had this fault on its last rank."""
    if outcome.status is None:
        return [f"the job did not end within {_LIMIT:g}s"]
    problems = [f"processes are left: {'; '.join(outcome.survivors)}"] if outcome.survivors else []
    if outcome.status == 0:
        problems.append("the job reported success")
    if len(outcome.reports) != 1:
        return [*problems, f"{len(outcome.reports)} reports were found, not 1 (do all hosts share --dir?)"]
    report, cause = outcome.reports[0], FAULTS[name].cause
    if report["cause"] != cause:
        problems.append(f"the cause is {report['cause']}, not {cause}")
    size = len(report["ranks"])
    if report["culprits"] != ([] if name == "mismatch" and size == 2 else [size - 1]):  # two sides of one make a tie
        problems.append(f"the culprits are {report['culprits']}, not [{size - 1}]")
    return problems


def main(given: argparse.Namespace) -> int:
    for name in given.causes:
        if name not in FAULTS:
            raise UsageError(
                f"There is no drill '{name}'.{values.suggestion(name, FAULTS)} There are: {', '.join(FAULTS)}."
            )
    results = []
    for name in given.causes or FAULTS:
        outcome = _run(name, given)
        problems = problems_of(name, outcome)
        summary = outcome.reports[0]["summary"] if outcome.reports else ""
        results.append({"drill": name, "passed": not problems, "problems": problems, "status": outcome.status})
        if not given.json:
            print(
                printable(f"{'FAILED' if problems else 'passed':<7}{name:<13}{'; '.join(problems) or summary}"),
                flush=True,
            )
            for line in outcome.log.splitlines()[-30:] if problems else ():
                print(f"    | {printable(line)}")
    if given.json:
        print(json.dumps(results))
    return int(not all(result["passed"] for result in results))


def _launcher(launch: list[str], backend: str, ranks: int) -> list[str]:
    if not launch:
        return local_torchrun(ranks) if backend == "torch" else local_launcher(ranks)
    takes_only_scripts = is_torchrun(launch) and {"--no_python", "--no-python"}.isdisjoint(launch)
    return [*launch, "--no_python"] if takes_only_scripts else launch


def _run(name: str, given: argparse.Namespace) -> Outcome:
    backend = given.backend or ("torch" if is_torchrun(given.launch) else installed_backend())
    launcher = _launcher(given.launch, backend, 3 if name == "mismatch" else 2)
    with contextlib.ExitStack() as stack:
        try:
            if given.dir:
                Path(given.dir).mkdir(parents=True, exist_ok=True)
                folder = tempfile.mkdtemp(prefix=f"{name}-", dir=given.dir)
            else:  # here rather than in /tmp, which hosts rarely share
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=".hvdsafe-drill-", dir="."))
            limits = {
                "timeout": 5,
                "busy_timeout": 10,
                "exit_timeout": 5,
                "startup_timeout": 20 if name == "init_timeout" else 120,
            }
            options = [f"--option={key}={value}" for key, value in {**limits, "dir": Path(folder).resolve()}.items()]
            options.append(f"--backend={backend}")
            options += [f"--framework={given.framework}"] if given.framework else []
            # The environment would override the drill's limits.
            neutral = {f"HVDSAFE_{key.upper()}": "" for key in (*limits, "dir", "action", "enabled")}
            command = [*launcher, sys.executable, "-m", "hvdsafe.drill.job", name, *options]
            launch = stack.enter_context(Launch(command, Path(folder), neutral))
        except OSError as error:
            raise UsageError(
                f"Cannot start the drill: {error}. Check the launch command, or choose another --dir."
            ) from error
        return launch.finish(_LIMIT)
