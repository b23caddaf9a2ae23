"""A job with company, in which one thing happens: `python accompanied.py runs EVENTS RANKS COMPANY [plain]`.

EVENTS are separated by commas, and each follows some steps. RANKS are where they happen. COMPANY names that of each
rank, as in "logger+timer,,sampler".
"""

import functools
import importlib
import time

import company
import orders
import work
from common import LONG, RUNS_ON, init, main, rank, tell, train

import hvdsafe
from hvdsafe.drill.faults import FAULTS


def _act(event):
    if event == "prefetch":
        return functools.partial(work.Prefetcher(), LONG)
    if event in work.HEALTHY or event.endswith("_on_fuse"):
        return functools.partial(work.HEALTHY.get(event) or getattr(work, event), LONG)
    if event in orders.HEALTHY:
        return functools.partial(orders.HEALTHY[event], LONG)
    if event in work.BLOCKED:
        return work.BLOCKED[event][0]
    return work.ENDLESS.get(event) or FAULTS[event].act


def runs(events, ranks, companies, plain=""):
    def happen(event):
        if str(rank) in ranks.split(","):
            tell(f"event: {event} on rank {rank} at {time.time():.3f}")
            acts[event]()

    def batches(event):
        for step in range(12):
            if step == 10 and places[event] == "input":
                happen(event)
            yield step

    acts = {event: _act(event) for event in events.split(",")}
    places = {event: FAULTS[event].place if event in FAULTS else "step" for event in acts}
    own_company = list(filter(None, companies.split(",")[rank].split("+")))
    if "start" in places.values():
        # The time to the job's end is measured from the event, and must not include the other ranks' slow import.
        importlib.import_module({"mpi": "mpi4py", "distributed": "torch"}.get(RUNS_ON, f"horovod.{RUNS_ON}"))
        company.start(own_company)
        happen(events)
    if plain:
        # Horovod has no sections, so a slow start after its init would count as a stall.
        at_each_step = company.start(own_company)
        importlib.import_module(f"horovod.{RUNS_ON}").init()
    else:
        init()
        with hvdsafe.section("starting the company", timeout="10m"):
            at_each_step = company.start(own_company)
    for event in acts:
        for step in hvdsafe.iterate(batches(event)) if places[event] == "input" and not plain else batches(event):
            at_each_step()
            time.sleep(0.04)
            if step == 10 and places[event] == "step":
                happen(event)
            train(1)


main()
