"""Prints the figures of docs/performance.md: python -m benchmarks.run [PART...]"""

import compileall
import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import plot, scorecard
from hvdsafe.drill.launch import Launch, local_launcher

ROOT = Path(__file__).parents[1]
INIT = """
import gc, json, time, horovod.tensorflow as hvd
gc.collect()  # the import leaves a full collection due, which whatever comes next would pay for
began = time.perf_counter()
{}
if hvd.rank() == 0: print("RESULT", json.dumps(time.perf_counter() - began))
"""


def result_of(*words, ranks=0, python=sys.executable):
    with tempfile.TemporaryDirectory() as folder:
        launcher = [str(Path(python).with_name("mpirun")), *local_launcher(ranks)[1:]] if ranks else []
        command = [*launcher, str(python), *words]
        with Launch(command, Path(folder), {"HVDSAFE_DIR": folder}, ROOT) as job:
            status, log, *_ = job.finish(600)
    found = re.search(r"RESULT (.*)", log)
    if status != 0 or not found:
        sys.exit(f"{' '.join(words)} gave no result:\n{log[-3000:]}")
    return json.loads(found[1])


def spread(samples, unit, digits=".3g"):
    low, middle, high = statistics.quantiles(samples, n=4, method="inclusive")
    return f"{middle:{digits}} {unit} ({low:{digits}} to {high:{digits}})"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells):
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def calls():
    alone = result_of("-m", "benchmarks.calls", str(ROOT / ".venv-peer/bin/python"))
    for name in ("step", "step with notes"):
        ratio = statistics.median(alone["heartbeat"]) / statistics.median(alone[name])
        row(name, spread(alone[name], "us"), f"heartbeat {spread(alone['heartbeat'], 'us')}, {ratio:.0f} times as much")
    for name in ("function hook", "session hook"):
        added = [hooked - plain for hooked, plain in zip(alone[name], alone["unhooked"])]
        row(name, f"adds {spread(added, 'us')}", "")
    row("peer's monitor", "", f"{alone['peer_mb']:.0f} MB")


def votes():
    together = result_of("-m", "benchmarks.calls", ranks=2)
    _votes(together)
    _votes(result_of("-m", "benchmarks.calls", ranks=2, python=ROOT / ".venv-mpich/bin/python"))
    row("a long wait", f"{together['wait_cpu']:.1%} of a core", "")


def monitor():
    found = result_of("-m", "hvdsafe", "run", "-m", "benchmarks.monitor", ranks=2)
    row(
        f"{found['helpers']} helpers",
        f"{found['together']:.1f} MB, or {found['sum']:.1f} MB with shared pages twice",
        "",
    )
    (before, after), (leader, standby) = found["megabytes"], found["healthy"]
    cost = f"{before:.1f} MB, {after:.1f} MB a million steps later; {leader:.2%} of a core, the standby {standby:.2%}"
    row("monitor", cost, "")
    stalled = found["stalled"]
    cost = f"{stalled['monitor']:.1%} of a core, and {stalled['rank']:.1%} in the rank"
    row("monitor in a stall, 500 threads, 64 children", cost, "")


def _votes(found):
    def figures(name, digits=".3g"):
        return f"mean {statistics.mean(found[name]):.0f} us; {spread(found[name], 'us', digits)}"

    peers = f"Session.run {figures('Session.run', '.0f')}; Iallreduce {figures('Iallreduce')}"
    for name in ("agree", "barrier"):
        faster = statistics.mean(found["Session.run"]) / statistics.mean(found[name])
        row(f"{name}, {found['mpi']}", figures(name), f"{peers}; Session.run takes {faster:.0f} times as long")


def training():
    for kind in ("keras", "loop", "returnn"):
        found = result_of("-m", "benchmarks.training", kind, ranks=2)
        total = sum(found["shares"].values())
        parts = ", ".join(f"{name} {share:.3%}" for name, share in found["shares"].items())
        name = f"training, {kind}, {1000 * found['step_seconds']:.0f} ms steps"
        row(name, f"{total:.2%} of a core: {parts}", "")


def keras():
    for name, found in result_of("-m", "benchmarks.keras_fit", ranks=2).items():
        more = [100 * (ours / plain - 1) for plain, ours in zip(found["plain"], found["ours"])]
        row(
            f"hvdsafe.keras.fit, {name}",
            f"adds {spread(more, '%', '.1f')}",
            f"model.fit {spread(found['plain'], 'ms')}",
        )


def init():
    pairs = [
        [result_of("-c", INIT.format(call), ranks=2) for call in ("hvd.init()", "import hvdsafe; hvdsafe.init()")]
        for _ in range(15)
    ]
    added = [ours - plain for plain, ours in pairs]
    row(
        "init",
        f"adds {spread(added, 's', '.2f')}",
        f"hvd.init {spread([pair[0] for pair in pairs], 's', '.2f')}",
    )


def stderr():
    pairs = [[result_of("-m", "benchmarks.stderr", mode) for mode in ("protected", "plain")] for _ in range(5)]
    ours, plain = zip(*pairs)
    row("stderr into a pipe", spread(ours, "MB/s", ".0f"), f"plain {spread(plain, 'MB/s', '.0f')}")


def ending():
    pairs = [[scorecard.run("stuck", is_plain)[1] - scorecard.LIMIT for is_plain in (False, True)] for _ in range(3)]
    ours, peer = zip(*pairs)
    row(
        "deadline to job gone, 3 ranks",
        spread(ours, "s", ".1f"),
        f"stall shutdown {spread(peer, 's', '.1f')}",
    )


def scale():
    heading("simulated ranks", "deadline to report", "leader's CPU", "peak memory", "open files", "log lines")
    results = [result_of("-m", "benchmarks.scale", str(size)) for size in (16, 256, 4096, 16384)]
    for found in results:
        row(
            found["ranks"],
            f"{found['seconds']:.2f} s",
            f"{found['load']:.1%}",
            f"{found['mb']:.0f} MB",
            found["files"],
            found["lines"],
        )
    (ROOT / "docs/scale.svg").write_text(plot.svg(results))


def drills():
    heading("drill", "hvdsafe: ends after", "culprit", "stack", "Horovod: ends after", "culprit", "stack")
    for cells in scorecard.rows():
        row(*cells)


def company():
    heading("job", "hvdsafe: ends after", "culprit", "stack", "Horovod: ends after", "culprit", "stack")
    for cells in scorecard.rows_with_company():
        row(*cells)


def _run_in(environment, module):
    print(flush=True)
    subprocess.run([ROOT / environment / "bin/python", "-m", module], cwd=ROOT, check=True, timeout=1800)


def torchrun():
    _run_in(".venv-torch", "benchmarks.torchrun")


def nccl():
    _run_in(".venv-cuda", "benchmarks.nccl")


if __name__ == "__main__":
    in_order = (calls, votes, monitor, training, keras, init, stderr, ending, scale, drills, company, torchrun, nccl)
    parts = {part.__name__: part for part in in_order}
    unknown = set(sys.argv[1:]) - set(parts)
    if unknown:
        sys.exit(f"Unknown parts {sorted(unknown)}. There are: {', '.join(parts)}.")
    compileall.compile_dir(ROOT / "hvdsafe", quiet=1)  # as pip does on installing
    heading("what", "hvdsafe", "compared with")
    for name in sys.argv[1:] or parts:
        parts[name]()
