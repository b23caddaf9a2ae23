"""A small training job with one fault or one healthy pause: `mpirun -np 3 python -m hvdsafe.drill.job stuck`."""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator
from typing import Callable

import hvdsafe
from hvdsafe.drill.faults import FAULTS, PAUSES
from hvdsafe.drill.trainers import TRAINERS, Setting
from hvdsafe.launchers import launcher

STEPS = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("event", choices=[*FAULTS, *PAUSES])
    parser.add_argument("--rank", type=int, default=-1, help="where it happens; negative counts from the last rank")
    parser.add_argument("--step", type=int, default=3, choices=range(1, STEPS))
    parser.add_argument("--pause", type=float, default=6.0, help="seconds that a healthy pause lasts")
    parser.add_argument("--framework", choices=["tensorflow", "torch"])
    parser.add_argument("--backend", choices=list(TRAINERS), default="horovod")
    parser.add_argument("--plain", action="store_true", help="run without hvdsafe, for comparison")
    parser.add_argument("--group-timeout", type=float, default=1800.0, help="PyTorch's own, in seconds")
    parser.add_argument("--option", action="append", default=[], metavar="NAME=VALUE")
    given = parser.parse_args()

    fault = FAULTS.get(given.event)
    act: Callable[[], None] = fault.act if fault else lambda: PAUSES[given.event](given.pause)
    rank, size = launcher.rank_and_size()

    def fail_at(place: str, step: int) -> None:
        if (place, step, rank) == (fault.place if fault else "step", given.step, given.rank % size):
            print(f"drill: {given.event} on rank {rank} at {time.time():.3f}", flush=True)
            act()

    def batches() -> Iterator[int]:
        for step in range(STEPS):
            fail_at("input", step)
            yield step

    trainer = TRAINERS[given.backend](Setting(given.framework, given.group_timeout))
    options = dict(option.split("=", 1) for option in given.option)
    if not given.plain:
        trainer.protect_early(options)
    fail_at("start", given.step)
    train = trainer.start(None if given.plain else options)
    needs_iterate = fault is not None and fault.place == "input" and not given.plain
    for step in hvdsafe.iterate(batches()) if needs_iterate else batches():
        fail_at("step", step)
        train()


if __name__ == "__main__":
    main()
