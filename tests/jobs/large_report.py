"""The report of a made-up job of 4,096 ranks: `python -m tests.jobs.large_report FOLDER` writes it."""

import random
import sys
from pathlib import Path

from hvdsafe.diagnosis.roles import Job
from hvdsafe.jobdir import store
from hvdsafe.model.evidence import Event, Evidence, PythonFrame, PythonThread, StepMark
from hvdsafe.report import build, render
from tests.unit.states import LIMITS, state, verdict_on

SIZE, CULPRIT, NOW = 4096, 2741, 600.0


def _evidence(rank, draw):
    own = ("load", 41) if rank == CULPRIT else ("layer", 100 + rank % 40)
    frames = [PythonFrame("/u/train.py", 9, "main"), PythonFrame("/u/model.py", own[1], own[0])]
    frames += [PythonFrame(f"/site-packages/torch/part{depth}.py", 1, "call") for depth in range(20)]
    python = (PythonThread("MainThread", True, 1, tuple(frames)),)
    if rank >= 8 and rank != CULPRIT:
        return Evidence(python=python)
    marks = [StepMark(NOW + 1.5 * left, draw.randint(4, 5) if left > 20 else 2) for left in range(160)[::-1]]
    return Evidence(python=python, events=(Event(NOW, "Python"),), step_marks=tuple(marks))


def write(folder):
    draw, states = random.Random(0), []
    for rank in range(SIZE):
        place = {} if rank == CULPRIT else {"place": "allreduce", "name": f"all_reduce among stage {rank % 40}"}
        states.append(state(rank, NOW, host=f"node-{rank // 8:03}", step=81234, step_time=0.33, **place))
    evidence = {rank: _evidence(rank, draw) for rank in range(SIZE)}
    about = {"name": "large", "job": "1234", "action": "abort", "time": "2027-01-02T03:12:44+0000"}
    report = build.build(verdict_on(NOW, states), Job(NOW, states, LIMITS), evidence, about)
    folder.mkdir(parents=True)
    store.write_report(folder, report, render.in_full(report))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
