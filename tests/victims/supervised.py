"""Programs for tests/jobs/test_supervisor.py."""

import os
import signal
import sys
import time

from common import fault, get_going, main, rank, tell, train, train_until


def crashes():
    get_going()
    fault("read_a_null_pointer")()


def trains_until_there_are_metrics():
    get_going()
    train_until("job.prom")


def counts_signals():
    received = []
    signal.signal(signal.SIGUSR1, lambda *_: received.append(True))
    get_going()
    while len(received) == 0:
        train(1)
        time.sleep(0.02)
    for _ in range(10):  # a second one would come meanwhile
        train(1)
        time.sleep(0.02)
    tell(f"got {len(received)} signal")


def execs_and_crashes(execs):
    if int(execs):
        os.execv(sys.executable, [sys.executable, *sys.argv[:2], str(int(execs) - 1)])
    get_going()
    train_until("go")
    if rank == 1:
        print("my last words", file=sys.stderr, flush=True)
        fault("read_a_null_pointer")()
    train()


main()
