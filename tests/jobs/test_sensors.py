"""Work that is hard to see from outside, and kernels that show less than the usual."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from hvdsafe.drill.launch import local_launcher
from hvdsafe.model.samples import Kind
from hvdsafe.monitor.watch.worker_counters import WorkerCounters
from tests.jobs.harness import LIMIT, assert_ended, assert_survived, in_own_mounts, victim, wait_until
from tests.standins import build

GVISOR = "wchan syscall schedstat children netlink"


@pytest.fixture
def run(jobs, surroundings):
    def run(event, ranks="0", env=None, **settings):
        return jobs.run("accompanied.runs", event, ranks, "logger,", env={**surroundings, **(env or {})}, **settings)

    return run


@pytest.fixture
def hiding(tmp_path):
    return lambda names: {"LD_PRELOAD": str(build.preloaded("hide_sensors", tmp_path)), "HIDDEN": names}


def test_a_memory_map_on_fuse_is_read(jobs, run):
    if not os.access("/dev/fuse", os.W_OK):
        pytest.skip("needs FUSE")
    (jobs.folder / "mount").mkdir()
    mounted = [*in_own_mounts(), sys.executable, str(build.HERE / "fuse.py"), str(jobs.folder / "mount")]
    assert_survived(run("read_a_memory_map_on_fuse", launcher=[*mounted, *local_launcher(2)]), jobs, "reading")


@pytest.mark.parametrize("hidden", ["wchan", "wchan syscall"])
def test_small_messages_are_seen_without_wchan(jobs, run, hiding, hidden):
    assert_survived(run("exchange_messages", env=hiding(hidden)), jobs, "getting messages")


def test_a_thread_that_an_ignored_signal_wakes_on_a_silent_socket_is_blocked(jobs, surroundings):
    outcome = jobs.run("accompanied.runs", "receive_nothing", "0", "short_commands,", env=surroundings)
    assert_ended(outcome, "stuck", [0])
    assert "getting messages" not in outcome.log


def test_a_local_server_s_work_is_awaited(jobs, run):
    assert_survived(run("await_a_working_server"), jobs, "running")


def test_the_advice_on_a_silent_server_names_section(run):
    assert "hvdsafe.section" in assert_ended(run("await_an_idle_server"), "stuck", [0])["next"]


@pytest.mark.parametrize("loop", ["print_a_lot", "log_a_lot"])
def test_a_log_is_no_work(run, loop):
    assert "is printing" in assert_ended(run(loop, "0,1", busy_timeout=4), "late", [0, 1])["why"]


def test_a_sandbox_delays_no_plain_hang(run, hiding):
    assert "no sign of life" in assert_ended(run("sleep", env=hiding(GVISOR)), "stuck", [0])["why"]


def test_a_transfer_that_a_sandbox_hides_is_spared(jobs, run, hiding):
    assert_survived(run("download", env=hiding("wchan syscall netlink")), jobs, "hidden by a failed sensor")


def test_hidepid_delays_no_hang_and_hides_no_child(run):
    script = 'mount -t proc -o hidepid=1,gid=54321 proc /proc && exec setpriv --bounding-set=-sys_ptrace "$@"'
    launcher = [*in_own_mounts(), "sh", "-c", script, "sh", *local_launcher(2)]
    outcome = run("child,await_a_sleeping_child", launcher=launcher)
    assert "event: await_a_sleeping_child" in outcome.log
    assert "no sign of life" in assert_ended(outcome, "stuck", [0])["why"]


def test_doctor_names_missing_sensors(jobs, hiding):
    with jobs.launch("-m", "hvdsafe.cli.checks", "sensors", launcher=[], env=hiding(GVISOR)) as check:
        log = check.finish(LIMIT).log
    assert "sock_diag" in log and "wchan" in log and "/proc/PID/io" not in log


def test_the_rank_is_asked_nothing_until_a_limit_is_near(jobs, surroundings):
    limits = {"timeout": None, "exit_timeout": None, "env": surroundings}
    assert_survived(jobs.run_program(*victim("accompanied.runs", "join_a_writer", "0", ","), **limits), jobs)
    samples = [json.loads(text) for text in re.findall(r": sample (.*)", jobs.debug_log.read_text())]
    assert len(samples) > 3 and all(awaited == [[], [], False, False] for _, _, awaited, *_ in samples)


def test_a_server_stays_awaited_while_the_thread_that_waits_for_it_is_awake(surroundings):
    # The handler stands for the moment in which a woken thread waits for a core.
    program = f"""
import signal, socket
def stay_awake(*_):
    print(flush=True)
    while True: pass
signal.signal(signal.SIGUSR1, stay_awake)
socket.create_connection(("127.0.0.1", {surroundings["VICTIM_SERVER"]})).recv(1)
"""

    def sees_server():
        workers = counters.count(0.1, set(), {client.pid}, finds_servers=True).workers
        return any(worker.kind is Kind.SERVER for worker in workers)

    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as client:
        try:
            counters = WorkerCounters(client.pid, time.monotonic())
            wait_until(sees_server, lambda: "the server")
            client.send_signal(signal.SIGUSR1)
            client.stdout.readline()
            assert sees_server()
        finally:
            client.kill()
