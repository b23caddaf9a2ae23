"""What a rank can do instead of stepping: work that comes to an end, waits that spin, and loops that never end."""

import builtins
import concurrent.futures
import ctypes
import logging
import mmap
import multiprocessing
import os
import queue
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time

from hvdsafe.drill.faults import PAUSES, compute, read_slowly, write_slowly

_BLOCK = 20_000


def _library(kind=ctypes.CDLL):
    return kind(os.environ["VICTIM_LIBRARY"])


def native(seconds):
    _library().compute_for(int(1000 * seconds))


def native_with_the_gil(seconds):
    _library(ctypes.PyDLL).compute_for(int(1000 * seconds))


def native_pool(seconds):
    _library().compute_in_a_pool(int(1000 * seconds))


def fill_memory(seconds):
    kept, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline:
        kept.append(os.urandom(400_000))
        time.sleep(0.1)


def _store(request):
    """A connection to the store of tests/jobs/store.py."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * _BLOCK)
    connection.connect(("127.0.0.1", int(os.environ["VICTIM_STORE"])))
    connection.sendall(request)
    return connection


def upload(seconds):
    deadline = time.monotonic() + seconds
    with _store(b"P") as store:
        while time.monotonic() < deadline:
            store.sendall(bytes(_BLOCK))


def download(seconds):
    deadline = time.monotonic() + seconds
    with _store(b"G") as store:
        store.settimeout(60)
        while time.monotonic() < deadline:
            store.recv(_BLOCK)


def _server():
    """A connection to tests/jobs/server.py."""
    return socket.create_connection(("127.0.0.1", int(os.environ["VICTIM_SERVER"])), timeout=3600)


def await_a_working_server(seconds):
    with _server() as server:
        server.sendall(b"%f\n" % seconds)
        server.recv(1)


def exchange_messages(seconds):
    deadline = time.monotonic() + seconds
    with _store(b"M") as store:
        store.settimeout(60)
        while time.monotonic() < deadline:
            store.sendall(b".")
            store.recv(1)


def read_a_memory_map(seconds, path=None):
    with open(path, "rb") if path else tempfile.TemporaryFile(dir=".") as file:
        if not path:
            file.write(bytes(1 << 20))
            file.flush()
            os.fsync(file.fileno())
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            with mmap.mmap(file.fileno(), 1 << 20, prot=mmap.PROT_READ) as pages:
                pages[:: mmap.PAGESIZE]
            time.sleep(0.1)


def read_a_memory_map_on_fuse(seconds):
    read_a_memory_map(seconds, os.environ["VICTIM_FILE"])


def _in_a_daemon(work):
    thread = threading.Thread(target=work, daemon=True, name="worker")
    thread.start()
    return thread


def join_a_writer(seconds):
    _in_a_daemon(lambda: write_slowly(seconds)).join()


def poll_for_a_reader(seconds):
    thread = _in_a_daemon(lambda: read_slowly(seconds))
    while thread.is_alive():
        time.sleep(0.1)


def await_an_event(seconds):
    done = threading.Event()
    _in_a_daemon(lambda: (read_slowly(seconds), done.set()))
    done.wait()


def await_an_upload(seconds):
    concurrent.futures.ThreadPoolExecutor(1).submit(upload, seconds).result()


def await_a_computing_thread(seconds):
    concurrent.futures.ThreadPoolExecutor(1).submit(compute, seconds).result()


def await_a_downloading_child(seconds):
    child = multiprocessing.get_context("fork").Process(target=download, args=[seconds])
    child.start()
    child.join()


def run_many_commands(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        subprocess.run(["sleep", "0.1"], check=True)


def run_many_threads(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        _in_a_daemon(lambda: compute(0.005)).join()


class Prefetcher:
    """Its thread reads a little for each step, just as a sampler does. Then its storage turns slow."""

    def __init__(self):
        self._batches, self._slow_for = queue.Queue(1), []
        _in_a_daemon(self._fill)

    def _fill(self):
        while True:
            is_slow = bool(self._slow_for)
            read_slowly(self._slow_for.pop() if is_slow else 0.01)
            self._batches.put(is_slow)

    def __call__(self, seconds):
        self._slow_for.append(seconds)
        while not self._batches.get():
            pass


def tear_down_slowly(seconds):
    class Heap:
        def __del__(self, compute_for=_library(ctypes.PyDLL).compute_for):  # noqa: B008 - modules are gone by then
            compute_for(int(1000 * seconds))

    builtins.heap = Heap()


HEALTHY = {
    **PAUSES,
    **{
        work.__name__: work
        for work in (
            native,
            native_with_the_gil,
            native_pool,
            fill_memory,
            upload,
            download,
            join_a_writer,
            poll_for_a_reader,
            await_an_event,
            await_an_upload,
            await_a_computing_thread,
            await_a_downloading_child,
            run_many_commands,
            run_many_threads,
            tear_down_slowly,
            await_a_working_server,
            exchange_messages,
            read_a_memory_map,
        )
    },
}


def sleep():
    time.sleep(3600)


def take_a_lock_twice():
    lock = threading.Lock()
    lock.acquire()
    lock.acquire()


def receive_nothing():
    _store(b"N").recv(1)


def await_an_idle_server():
    with _server() as server:
        server.sendall(b"idle\n")
        server.recv(1)


def await_a_sleeping_child():
    subprocess.run([sys.executable, "-c", "import time; time.sleep(3600)"], check=True)


def spin_on_a_lock():
    _library().spin_on_a_lock()


def spin_in_cuda():
    cuda = ctypes.CDLL("libcuda.so.1")
    cuda.cuInit(0)
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 1)
    cuda.simulate_wait_for_hung_kernel(1)


def loop():
    while True:
        pass


def runaway_regex():
    re.match("(a+)+$", "a" * 80 + "b")


def print_and_sleep():
    while True:
        print("waiting for the data", flush=True)
        time.sleep(0.2)


def print_a_lot():
    while True:
        print("x" * 3000, flush=True)
        time.sleep(0.2)


def log_a_lot():
    log = logging.Logger("retries")
    log.addHandler(logging.FileHandler(f"train-{os.getpid()}.log"))
    while True:
        log.error("x" * 120)
        time.sleep(0.01)


def read_again_and_again():
    while True:
        with open(__file__, "rb") as file:
            file.read()


# Each with its cause.
BLOCKED = {
    **{
        work.__name__: (work, "stuck")
        for work in (sleep, take_a_lock_twice, receive_nothing, await_a_sleeping_child, await_an_idle_server)
    },
    "spin_on_a_lock": (spin_on_a_lock, "stuck"),
    "spin_in_cuda": (spin_in_cuda, "gpu_hang"),
}
ENDLESS = {
    work.__name__: work for work in (loop, runaway_regex, print_and_sleep, print_a_lot, log_a_lot, read_again_and_again)
}
