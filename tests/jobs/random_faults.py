"""Fails a job at seeded points of a step, and compares what the next attempt would find with an unbroken run."""

import os
import random
import re

from tests.jobs.harness import victim

TRIALS = int(os.environ.get("RESCUE_TRIALS", 2))
_POINTS = 6  # no style has more in a step


def assert_checkpoints_are_whole_steps(jobs, style, kinds=("hang", "kill", "kill_soon"), **settings):
    def run(*words):
        return jobs.run_program("-m", "hvdsafe", "run", *victim(*words), **settings)

    chance = random.Random(style)
    faults = [("hang", 0, 6, 0 if style != "Mpi" else 4)]  # between two steps, where a rescue must succeed
    for _ in range(TRIALS):
        kind = chance.choice(kinds)
        faults.append((kind, chance.randrange(2), chance.randrange(3, 8), chance.randrange(_POINTS)))
    folders, were_saved = [f"trial-{number}" for number in range(len(faults))], []
    for folder, fault in zip(folders, faults):
        outcome = run("rescued.fails", style, folder, *fault)
        assert outcome.status not in (0, None) and outcome.survivors == [], f"{fault}\n{outcome.log}"
        (told,) = re.findall(r"hvdsafe: rescue: .*", outcome.log)
        assert "failed to save" not in told, f"{fault}\n{outcome.log}"
        were_saved.append(" saved " in told and "may not be a whole step" not in told)
        print(fault, told)
    log = run("rescued.checks", style, *folders).log
    found = [re.search(rf"{folder} equals steps \[(\d+)\]", log) for folder in folders]
    assert all(found), f"{faults}\n{log}"
    assert [int(step[1]) > 2 for step in found] == were_saved and were_saved[0], f"{faults}\n{log}"
