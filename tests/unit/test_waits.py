"""Following real waits of real threads."""

import concurrent.futures
import multiprocessing
import os
import queue
import socket
import subprocess
import sys
import threading
import time
import types

import psutil
import pytest

from hvdsafe.monitor.watch import socket_counters, system_calls
from hvdsafe.rank import waits
from tests.jobs.harness import wait_until

pytestmark = pytest.mark.portable
LIMIT = 30


@pytest.fixture
def over():
    """The threads of a test block on this socket, which is no wait of Python's, until the test is over."""
    ours, theirs = socket.socketpair()
    theirs.settimeout(LIMIT)
    before = set(threading.enumerate())
    with ours, theirs:
        yield lambda: theirs.recv(1)
        ours.close()
        for thread in set(threading.enumerate()) - before:
            thread.join(LIMIT)


def start(target, *arguments):
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.is_ours = True
    thread.start()
    return thread


def assert_leads_to(wait, *expected):
    waiter, deadline = start(wait), time.monotonic() + LIMIT
    wanted = {waiter.native_id, *(getattr(found, "native_id", found) for found in expected)}
    pytests = {number for number, python in waits.python_threads().items() if not getattr(python.thread, "is_ours", 0)}
    pytests -= wanted
    while set(waits.follow(waits.python_threads(), [waiter.native_id], False).ids) - pytests != wanted:
        assert time.monotonic() < deadline, waits.follow(waits.python_threads(), [waiter.native_id], False)
        time.sleep(0.01)


def test_a_join_leads_to_its_thread_and_on_to_the_child_of_that(over):
    start(over)
    with subprocess.Popen(["sleep", str(LIMIT)]) as child:
        middle = start(child.wait)
        assert_leads_to(middle.join, middle, child.pid)
        child.kill()


def test_a_thread_that_has_not_begun_is_told_from_one_that_runs(over):
    class SlowToBegin(threading.Thread):
        def _bootstrap(self):
            may_begin.wait(LIMIT)
            super()._bootstrap()

    def start_and_join():
        late.start()
        late.join()

    def awaited():
        return waits.follow(waits.python_threads(), [waiter.native_id], False)

    may_begin, late = threading.Event(), SlowToBegin(target=over, daemon=True)
    waiter = start(start_and_join)
    wait_until(lambda: awaited().is_changing, awaited)
    may_begin.set()
    wait_until(lambda: late.native_id in awaited().ids and not awaited().is_changing, awaited)


@pytest.mark.parametrize("wait", [lambda future: future.result(), lambda future: concurrent.futures.wait([future])])
def test_a_future_leads_to_its_own_worker(over, wait):
    def work():
        workers.put(threading.current_thread())
        over()

    pool, workers = concurrent.futures.ThreadPoolExecutor(2), queue.Queue()
    pool.submit(work)
    workers.get(timeout=LIMIT)
    future = pool.submit(work)
    pool.shutdown(wait=False)
    assert_leads_to(lambda: wait(future), workers.get(timeout=LIMIT))


def test_a_map_leads_to_its_worker(over):
    def work(_):
        workers.put(threading.current_thread())
        over()

    pool, workers = concurrent.futures.ThreadPoolExecutor(1), queue.Queue()
    results = pool.map(work, [0])
    pool.shutdown(wait=False)
    assert_leads_to(lambda: list(results), workers.get(timeout=LIMIT))


def test_a_join_of_a_thread_leads_to_no_consumer_of_a_queue(over):
    start(lambda lines: over() and lines.task_done(), queue.Queue())
    joined = start(over)
    assert_leads_to(joined.join, joined)


def test_following_never_consumes_the_program_s_iterator():
    futures = [concurrent.futures.Future() for _ in range(3)]
    given = iter(futures)
    holder = types.SimpleNamespace(f_code=concurrent.futures.as_completed.__code__, f_locals={"fs": given})
    waits.follow({1: waits.PythonThread(None, [holder])}, [1], False)
    assert list(given) == futures


def test_a_queue_leads_to_the_threads_that_put_and_not_to_others_that_know_it(over):
    class Trainer:
        def __init__(self):
            self.batches = queue.Queue()

        def produce(self):
            self.batches.put(over())

        def sample(self):
            over()

    trainer = Trainer()
    start(trainer.sample)
    assert_leads_to(trainer.batches.get, start(trainer.produce))


def test_an_event_leads_to_the_thread_that_sets_one(over):
    def work():
        over()
        done.set()

    done = threading.Event()
    start(lambda: set(over()))
    assert_leads_to(done.wait, start(work))


def test_a_sleep_in_a_loop_is_told_from_a_single_one():
    def here():
        return waits.is_in_loop(sys._getframe(1))

    found = [here()]
    while len(found) < 2:
        found.append(here())
    assert [*found, here()] == [False, True, False]


def test_a_pool_s_result_leads_to_its_processes():
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        result = pool.apply_async(time.sleep, [LIMIT])
        waiter, deadline = start(result.wait, LIMIT), time.monotonic() + LIMIT
        pids = {child.pid for child in multiprocessing.active_children()}
        while not pids <= set(waits.follow(waits.python_threads(), [waiter.native_id], False).ids):
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_following_keeps_no_variable_of_the_program_s_alive(over):
    def hold(batches):
        tensor = held.pop()
        batches.put(over() and tensor)

    batches, held = queue.Queue(), [object()]
    tensor = held[0]
    holder = start(hold, batches)
    before = sys.getrefcount(tensor)
    assert_leads_to(batches.get, holder)
    assert sys.getrefcount(tensor) == before


def inode_of(connection):
    return os.fstat(connection.fileno()).st_ino


def test_a_socket_s_data_is_counted_and_its_chatter_is_not():
    def moved(size, count):
        before = socket_counters.traffic_by_inode()[inode_of(client)]
        for _ in range(count):
            server.sendall(bytes(size))
            client.recv(size, socket.MSG_WAITALL)
        done = socket_counters.traffic_by_inode()[inode_of(client)].since(before)
        return done.received, done.messages > 0

    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as client:
        server = listener.accept()[0]
        with server:
            assert [moved(20_000, 3), moved(1000, 9), moved(200, 50), moved(0, 0)] == [
                (60_000, True),
                (9000, True),
                (0, True),
                (0, False),
            ]
            assert socket_counters.peer_of(inode_of(client)) == inode_of(server)


def test_a_poll_that_was_interrupted_still_shows_its_socket():
    def sleep():
        return system_calls.sleep_of(child.pid, child.pid)

    ours, theirs = socket.socketpair()
    program = f"import socket; s = socket.socket(fileno={theirs.fileno()}); s.settimeout({LIMIT}); s.recv(1)"
    with ours, theirs, subprocess.Popen([sys.executable, "-c", program], pass_fds=[theirs.fileno()]) as child:
        process = psutil.Process(child.pid)
        wait_until(lambda: process.status() == psutil.STATUS_SLEEPING and sleep()[1], sleep)
        for change, status in ((process.suspend, psutil.STATUS_STOPPED), (process.resume, psutil.STATUS_SLEEPING)):
            change()
            wait_until(lambda status=status: process.status() == status, process.status)
        found = sleep()[1]
        ours.send(b".")
        assert found == [inode_of(theirs)]


def test_the_other_end_of_a_unix_socket_is_found():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert socket_counters.peer_of(inode_of(ours)) == inode_of(theirs)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="older versions hand over the GIL at most instructions")
def test_a_tight_loop_is_seen_to_run_python_and_a_blocked_call_is_not(over):
    done = []

    def loop():
        while not done:
            sum(number * number for number in range(1000))

    def innermost(thread):
        return sys._current_frames()[thread.ident]

    looping, blocked = threading.Thread(target=loop), threading.Thread(target=over)
    try:
        for thread in (looping, blocked):
            thread.start()
        wait_until(lambda: waits.awaits_only_the_gil(innermost(looping)), lambda: "a handover of the GIL")
        wait_until(lambda: innermost(blocked).f_code is over.__code__, lambda: "the call")
        wait_until(lambda: not waits.awaits_only_the_gil(innermost(blocked)), lambda: "the call to block")
    finally:
        done.append(True)
