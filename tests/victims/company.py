"""What runs beside training in users' jobs. Each function starts one kind, and may return what to do at each step."""

import atexit
import ctypes
import itertools
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

import hvdsafe


def _every(seconds, action, first_after=0):
    def repeat():
        time.sleep(first_after)
        while True:
            action()
            time.sleep(seconds)

    threading.Thread(target=repeat, daemon=True).start()


def wandb(interval=0.5):
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_DISABLE_GIT="true")
    os.environ.update({f"WANDB_{kind}DIR": os.getcwd() for kind in ("", "CACHE_", "CONFIG_", "DATA_")})
    with hvdsafe.section("starting wandb", timeout="10m"):
        import wandb

        run = wandb.init(project="test", settings=wandb.Settings(x_stats_sampling_interval=interval, silent=True))
    return lambda: run.log({"loss": 1.0})


def wandb_at_its_own_pace():
    """For a hang before the first step. Nothing is then known to be usual, and a faster tracker counts as work."""
    return wandb(interval=15)


def tensorboard():
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.event_file_writer import _AsyncWriter
    from tensorboard.summary.writer.record_writer import RecordWriter

    # EventFileWriter is these two around a file that it opens through TensorFlow, whose import takes seconds.
    writer = _AsyncWriter(RecordWriter(open(f"events-{os.urandom(4).hex()}", "wb")), flush_secs=0.3)  # noqa: SIM115
    _every(0.1, lambda: writer.write(Event(wall_time=time.time()).SerializeToString()))


def sampler():
    def sample():
        psutil.cpu_percent(percpu=True), psutil.virtual_memory(), psutil.net_io_counters()
        list(psutil.process_iter(["name", "memory_info"]))
        subprocess.run(["cat", "/proc/loadavg"], capture_output=True, check=True)  # as for nvidia-smi

    _every(0.3, sample)


def slow_starters():
    """A sampler of /proc and a writer of short records, which the monitor first sees before they have done anything."""
    records = os.open(f"records-{os.urandom(4).hex()}", os.O_WRONLY | os.O_CREAT)
    _every(0.002, Path("/proc/self/stat").read_bytes, first_after=2)
    _every(0.01, lambda: os.write(records, bytes(500)), first_after=2)


def many_children():
    """The monitor needs a while to find them all, so it ends this rank later than the others."""
    for _ in range(300):
        atexit.register(subprocess.Popen(["sleep", "600"]).kill)


def logger():
    log = logging.Logger("metrics")
    log.addHandler(logging.FileHandler(f"log-{os.urandom(4).hex()}"))
    _every(0.01, lambda: log.info("x" * 499))


def tqdm():
    import tqdm

    bar = tqdm.tqdm(total=1000, file=open(os.devnull, "w"))  # noqa: SIM115
    _every(0.2, bar.refresh)
    return bar.update


def timer():
    ticks, log = itertools.count(), os.open(os.devnull, os.O_WRONLY)
    signal.signal(signal.SIGALRM, lambda *_: os.write(log, b"tick %d\n" % next(ticks)))
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    atexit.register(lambda: signal.setitimer(signal.ITIMER_REAL, 0))  # Python drops its handlers as it ends


def heartbeat():
    child = subprocess.Popen(["sh", "-c", "while date >>heartbeat; do sleep 0.1; done"])
    atexit.register(child.kill)


def short_commands():
    """Their SIGCHLD wakes the main thread, as that of a sampler's does if it comes while Python has signals blocked."""

    def run():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        subprocess.run(["true"], check=True)

    _every(0.1, run)


def idle_workers():
    pool = multiprocessing.Pool(2)
    atexit.register(pool.terminate)
    return lambda: pool.apply(int)


def _in_sections(timeout):
    def visit():
        with hvdsafe.section("background", timeout=timeout):
            time.sleep(0.2)

    def stay():
        with hvdsafe.section("always", timeout=timeout):
            threading.Event().wait()

    _every(0.1, visit)
    _every(0, stay)


def section():
    _in_sections(None)


def timed_section():
    _in_sections("1h")


def native_poller():
    ctypes.CDLL(os.environ["VICTIM_LIBRARY"]).start_service(False)


def native_spinner():
    ctypes.CDLL(os.environ["VICTIM_LIBRARY"]).start_service(True)


LIGHT = [
    *("tensorboard", "sampler", "logger", "tqdm", "timer", "heartbeat", "idle_workers"),
    *("section", "timed_section", "native_poller"),
]
COSTLY = ["wandb", "native_spinner"]


def start(names):
    """Returns what to do at each step."""
    # Workers are forked before there are threads.
    ordered = sorted(names, key=lambda name: name != "idle_workers")
    actions = list(filter(None, [getattr(sys.modules[__name__], name)() for name in ordered]))
    return lambda: [action() for action in actions]
