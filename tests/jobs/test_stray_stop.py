"""Taking native stacks must neither leave a process stopped, nor resume one that somebody else has stopped."""

import ctypes
import os
import signal
import subprocess
import sys

import psutil
import pytest

from hvdsafe.monitor.collect.stacks import StackTaker
from hvdsafe.monitor.collect.stray_stop import StrayStop
from hvdsafe.monitor.watch.process import RankProcess
from tests.jobs.harness import wait_until

PTRACE_ATTACH, PTRACE_DETACH = 16, 17
ECHO = """
import ctypes, signal, sys, threading
def flood():
    kill, main = ctypes.CDLL(None).pthread_kill, ctypes.c_ulong(threading.main_thread().ident)
    while True:
        kill(main, signal.SIGALRM)
ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)  # anybody may trace it, also under Yama
signal.signal(signal.SIGALRM, lambda *_: None)
if sys.argv[1:]:
    threading.Thread(target=flood, daemon=True).start()
for line in sys.stdin:
    print(flush=True)
"""


@pytest.fixture
def child(request):
    command = [sys.executable, "-c", ECHO, *getattr(request, "param", ())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as started:
        os.set_blocking(started.stdout.fileno(), False)
        assert_answers(started)
        yield started
        started.kill()


def assert_answers(child):
    child.stdin.write(b"\n")
    wait_until(child.stdout.read, lambda: "an answer")


def await_stop(child):
    wait_until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_STOPPED, lambda: "the stop")


@pytest.mark.parametrize("child", [["flooded"]], indirect=True)
def test_a_process_that_gets_signals_runs_on_after_its_stacks_were_taken(child):
    taker = StackTaker(RankProcess(child.pid), None, -1)
    for _ in range(12):
        assert taker.trace()
        assert_answers(child)


@pytest.mark.parametrize("moment", ["before it starts", "before it attaches", "while it is attached"])
def test_a_process_that_another_has_stopped_stays_stopped(child, moment):
    def stop_at(now):
        if now == moment:
            child.send_signal(signal.SIGSTOP)
            if now != "while it is attached":
                await_stop(child)

    ptrace = ctypes.CDLL(None).ptrace
    stop_at("before it starts")
    stray_stop = StrayStop(RankProcess(child.pid))
    stop_at("before it attaches")
    stray_stop.look()
    assert ptrace(PTRACE_ATTACH, child.pid, None, None) == 0
    os.waitpid(child.pid, 0)
    stop_at("while it is attached")
    stray_stop.look()
    assert ptrace(PTRACE_DETACH, child.pid, None, None) == 0
    await_stop(child)
    stray_stop.undo()
    assert psutil.Process(child.pid).status() == psutil.STATUS_STOPPED
