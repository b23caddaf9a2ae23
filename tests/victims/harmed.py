"""Programs that must not end up with less than they would have without hvdsafe."""

import atexit
import contextlib
import ctypes
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time

import common
from common import LONG, rank, tell, train

import hvdsafe
from hvdsafe.drill.faults import block_for_ever, compute

URLS = (
    "https://bob:LOGINSECRET@data.invalid/x?sig=QUERYSECRET s3://AKIA:ab/SLASHSECRET@bucket/x "
    "postgres://u:p@ATSECRET@db.invalid/x \x1b[31mred"
)


def write_slowly(name, chunks=25):
    with open(name, "wb", buffering=0) as file:
        for _ in range(chunks):
            file.write(b"x" * 100_000)
            common.touch("writing")
            time.sleep(0.1)


def raises_with_work_to_do():
    common.get_going()
    if rank == 0:
        atexit.register(write_slowly, "final", 5)
        subprocess.Popen(["sh", "-c", "sleep 5; touch uploaded"], start_new_session=True, stderr=subprocess.DEVNULL)
        threading.Thread(target=write_slowly, args=["background"]).start()
        raise ValueError("a bad batch")
    train()


def fails_while_another_saves(failure, where, chunks=25):
    common.get_going()
    if rank == 1:
        common.wait_for("writing")
        if failure == "abort":
            hvdsafe.abort("the loss is NaN")
        if failure == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ValueError("a bad batch")
    if where == "thread":
        threading.Thread(target=write_slowly, args=["saved"], daemon=True).start()
    elif where == "compressing":
        with open("saved", "wb") as file:
            common.touch("writing")
            compute(3)
            file.write(bytes(2_500_000))
    else:
        with hvdsafe.section("save", timeout="1h") if where == "section" else contextlib.nullcontext():
            write_slowly("saved", int(chunks))
    train()


def raises_and_never_exits(how):
    common.get_going()
    if rank == 0:
        atexit.register(block_for_ever if how == "blocks" else lambda: write_slowly("endless", 10**6))
        raise ValueError("a bad batch")
    train()


def never_calls_init():
    from mpi4py import MPI

    deadline = time.monotonic() + LONG
    while MPI.COMM_WORLD.allreduce(time.monotonic() < deadline, MPI.LAND):
        sum(range(100_000))


def handles_a_hangup_in_its_last_steps():
    common.get_going()
    signal.signal(signal.SIGHUP, lambda *_: tell("handled"))  # after init, in which MPI takes this signal
    if rank == 0:
        os.kill(os.getpid(), signal.SIGHUP)
    for _ in range(3):
        time.sleep(0.3)  # steps that take time, so that the signal is seen to come before the end
        train(1)
    if rank == 0:
        time.sleep(LONG)


def ignores_the_order_to_end():
    common.get_going()
    if rank == 0:
        raise KeyboardInterrupt
    train()


def starts_in_a_deleted_folder():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
    common.get_going()


def signals_its_group():
    received = []
    signal.signal(signal.SIGUSR1, lambda *_: received.append(1))
    common.get_going()
    for send in (lambda: os.killpg(os.getpid(), signal.SIGUSR1), lambda: os.kill(-os.getpid(), signal.SIGUSR1)):
        send()
        train()
    tell("signals:", len(received))


def steps_on_one_of_very_many_threads():
    def step_and_stay():
        hvdsafe.cuda_synchronize()  # any call takes a slot of the flight record
        arrived.release()
        threading.Event().wait()

    def take_steps():
        deadline = time.monotonic() + LONG
        while hvdsafe.agree(time.monotonic() < deadline):
            time.sleep(0.1)

    common.get_going()
    arrived = threading.Semaphore(0)
    for _ in range(200):
        threading.Thread(target=step_and_stay, daemon=True).start()
        arrived.acquire()
    last = threading.Thread(target=take_steps)
    last.start()
    last.join()


def is_frozen_by_our_thread():
    def hold_the_gil(event, _):
        if event == "sys._current_frames" and threading.current_thread().name.startswith("hvdsafe"):
            ctypes.PyDLL(None).sleep(3600)

    common.get_going()
    if rank == 1:
        sys.addaudithook(hold_the_gil)
        time.sleep(3600)
    train()


def pauses_as_an_iterator_is_freed():
    """TensorFlow sleeps there in about one of nine cases, so the program does it in its place."""
    import tensorflow as tf

    common.init()
    iterator, deadline = iter(tf.data.Dataset.range(10).repeat()), time.monotonic() + LONG
    while hvdsafe.agree(time.monotonic() < deadline):
        next(iterator)
        train(1)
    del iterator
    time.sleep(LONG * 0.8)
    train()


class SleepsWhenFreed:
    def __init__(self, iterator):
        self.iterator = iterator

    def __del__(self, sleep=time.sleep, seconds=LONG):
        sleep(seconds)


def pauses_as_python_frees_a_young_iterator():
    import tensorflow as tf

    common.init()
    train()
    os.kept = SleepsWhenFreed(iter(tf.data.Dataset.range(10)))


def closes_all_descriptors():
    signal.signal(signal.SIGUSR1, lambda *_: None)
    os.closerange(3, 256)
    with contextlib.ExitStack() as stack:
        names = [stack.enter_context(open(f"shard-{number}", "wb")).name for number in range(200)]
        os.kill(os.getpid(), signal.SIGUSR1)
        common.wait_for("go on")
        tell("was given up:", signal.set_wakeup_fd(-1) == -1)
    tell("bytes:", sum(map(os.path.getsize, names)))


class Lasting:
    def __init__(self):
        self._numbers = itertools.count()

    def __iter__(self):
        return self._numbers


class Counting(Lasting):
    def __iter__(self):
        """It stays where it is."""
        return self

    def __next__(self):
        return next(self._numbers)


class Rewinding(Counting):
    def __iter__(self):
        self._numbers = itertools.count()
        return self


def takes_from_a_lasting_stream():
    def take(stream, stop, makes_a_new_loop, expected=range(9)):
        seen, batches = [], hvdsafe.iterate(stream)
        for _ in range(3):
            batches = hvdsafe.iterate(stream) if makes_a_new_loop else batches
            for index, batch in enumerate(batches):
                seen.append(batch)
                if index == 2 and stop(batches):
                    break
        assert seen == list(expected), seen
        return next(iter(stream))

    common.init()
    stops = (lambda _: rank == 0, lambda batches: batches.stop() if rank == 1 else None)
    for stop, makes_a_new_loop in itertools.product(stops, (False, True)):
        take(itertools.count(), stop, makes_a_new_loop)
        take((number for number in range(99)), stop, makes_a_new_loop)
        take(Lasting(), stop, makes_a_new_loop)
        take(Counting(), stop, makes_a_new_loop)
        take(Rewinding(), stop, makes_a_new_loop, expected=[0, 1, 2] * 3)
    assert take(itertools.count(), lambda batches: batches.stop(), False) == 9
    tell("no batch was lost")


def shows_secrets(how):
    common.get_going()
    hvdsafe.step(shard="https://data.invalid/s1?sig=NOTESECRET")
    if rank == 0 and how == "abort":
        hvdsafe.abort(URLS)
    if rank == 0:
        print(URLS, file=sys.stderr, flush=True)
        raise OSError(URLS)
    train()


if __name__ == "__main__":
    common.main()
