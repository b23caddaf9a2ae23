"""Programs that are slow or odd but healthy, on any backend."""

import atexit
import concurrent.futures
import contextlib
import functools
import gc
import hashlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

from common import LONG, fault, get_going, init, main, rank, tell, touch, train, train_until, wait_for

import hvdsafe
from hvdsafe.drill.faults import block_for_ever, compute, raise_an_error, write_slowly
from hvdsafe.launchers.launcher import rank_and_size


def hash_again_and_again(seconds):
    call, deadline = functools.partial(hashlib.sha256, bytes(50_000_000)), time.monotonic() + seconds
    while time.monotonic() < deadline:
        call()


def trains():
    get_going()


def trains_until_told():
    get_going()
    train_until("stop")


def rank_0_works(name):
    get_going()
    if rank == 0:
        (hash_again_and_again if name == "hash" else fault(name))(LONG)
    train()


def rank_0_waits_for_a_thread():
    get_going()
    working = concurrent.futures.ThreadPoolExecutor(1).submit(compute, LONG * (rank == 0))
    train()
    working.result()
    train()


def waits_for_a_thread_in_a_timed_section():
    def upload():
        with hvdsafe.section("upload", timeout="1h"):
            time.sleep(LONG)

    get_going()
    uploading = concurrent.futures.ThreadPoolExecutor(1).submit(upload)
    train()
    uploading.result()
    train()
    uploader = threading.Thread(target=upload)
    uploader.start()
    while uploader.is_alive():
        time.sleep(0.1)


def sleeps_with_a_failing_sensor(sensor):
    get_going()
    if sensor == "responder":
        sys._current_frames = None
    else:
        for folder in (f"/proc/{os.getpid()}", f"/proc/{os.getpid()}/task/{os.getpid()}"):
            subprocess.run(["mount", "--bind", os.devnull, f"{folder}/io"], check=True)
    for _ in range(20):  # a thread that never wakes does nothing that a sensor could miss
        time.sleep(LONG / 20)
    train()
    tell("survived")
    while True:
        time.sleep(0.1)


def polls_for_a_file_then_declares_a_silence():
    get_going()
    if rank == 0:
        compute(LONG)
        touch("done")
    wait_for("done")
    train()
    if rank == 1:
        with hvdsafe.section("upload", timeout="1h"):
            time.sleep(LONG + 2)
    train()


def exports_after_the_others_have_finished():
    get_going()
    write_slowly(LONG) if rank == 0 else hvdsafe.shutdown()


def exits_hard_after_shutdown():
    get_going()
    hvdsafe.shutdown()
    os._exit(0)


def votes_with_a_deadline_until_told():
    get_going()
    while hvdsafe.agree(not os.path.exists("stop"), timeout=3):
        train(1)


def forks_and_takes_signals():
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: tell("signalled"))
    init()
    with multiprocessing.Pool(2) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]
    try:
        raise_an_error()
    except ValueError:
        sys.excepthook(*sys.exc_info())  # as libraries do to log an error
    try:
        os.wait()
    except ChildProcessError:
        tell("ready")
    train_until("stop")


def logs_then_works_then_hangs():
    get_going()
    lines = 0
    while hvdsafe.agree(not os.path.exists("stop")):
        os.write(2, f"line {rank} {lines}.\n".encode())
        lines += 1
        time.sleep(0.002)
    tell("wrote", lines)
    _work_then_hang()


def _work_then_hang():
    if rank == 0:
        compute(LONG)
    train()
    tell("survived")
    block_for_ever() if rank == 1 else train()


def pauses_once_unwatched(unwatched):
    get_going()
    with hvdsafe.section("losing the monitor", timeout="1h"):
        wait_for("unwatched")
    train()
    if rank == int(unwatched):
        with hvdsafe.section("upload", timeout="1h"):
            time.sleep(2 * LONG)
    train()


def sees_the_wall_clock_step():
    get_going()
    before = time.time()
    touch("stepped")
    assert time.time() - before > 80000
    for _ in range(10):
        time.sleep(0.2)
        train(1)


def works_then_hangs():
    get_going()
    compute(LONG)
    tell("survived")
    block_for_ever()


def waits_for_a_file():
    get_going()
    if rank == 1:
        wait_for("go")
    train()


def starts_a_loader_that_reads_the_config():
    get_going()
    with hvdsafe.section("loading", timeout="1m"):
        subprocess.run([sys.executable, __file__, "idle_loader"], check=True)


def idle_loader():
    hvdsafe.protect(startup_timeout=1)
    time.sleep(2.5)


def uploads_on_sigterm():
    def save(*_):
        subprocess.Popen(["sh", "-c", "until [ -e go ]; do sleep 0.05; done; touch uploaded"], start_new_session=True)
        sys.exit(0)

    signal.signal(signal.SIGTERM, save)
    get_going()
    train_until("never")


def forks_a_daemon():
    get_going()
    if os.fork() == 0:
        os.setsid()
        os.closerange(0, 3)
        wait_for("go")
        touch("daemon lived")
        os._exit(0)


def abandons_generators_in_sections():
    def read():
        with hvdsafe.section("reading", timeout="1h"):
            yield

    get_going()
    for threshold in range(1, 400):
        gc.set_threshold(threshold)
        for _ in range(5):
            cycle = [read()]
            cycle.append(cycle)
            next(cycle[0])
        with hvdsafe.section("step"):
            pass


def pauses_with_other_options(*timeouts):
    init(**({} if timeouts[rank] == "default" else {"timeout": timeouts[rank]}))
    train()
    time.sleep(LONG)
    train()


def hangs_with_a_timeout_on_rank_0_only():
    init(**({"timeout": 1} if rank == 0 else {}))
    train()
    block_for_ever() if rank == 1 else train()


def is_disabled_on_rank_0_only():
    init(**({"enabled": False} if rank == 0 else {}))
    train()
    time.sleep(LONG)
    train()


def closes_all_descriptors():
    before = set(os.listdir("/proc/self/fd"))
    hvdsafe.protect(timeout=60)
    for number in set(os.listdir("/proc/self/fd")) - before:
        with contextlib.suppress(OSError):
            os.close(int(number))
    subprocess.run(["sh", "-c", f"kill -STOP {os.getpid()}; sleep 0.1; kill -CONT {os.getpid()}"], check=True)
    time.sleep(1.5)
    tell("trained to the end")


def fails_to_start_a_monitor():
    from mpi4py import MPI

    MPI.COMM_WORLD.Barrier()
    sys.executable = "/bin/false"
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(3):
        init()
        train()
        hvdsafe.shutdown()
    tell("leaked", len(os.listdir("/proc/self/fd")) - before)


def notes_what_is_on_a_gpu():
    class Tensor:
        device, shape = "cuda:0", ()

        def __repr__(self):
            tell("waited for the GPU")
            return "1.5"

    get_going()
    hvdsafe.step(loss=Tensor(), metrics={"all": [Tensor()]})
    block_for_ever()


def is_disabled():
    def surroundings():
        wakeup = signal.set_wakeup_fd(-1)
        hooks = (sys.excepthook, sys.exit, os._exit, threading.excepthook, vars(threading)["_shutdown"])
        return hooks, wakeup, os.fstat(2).st_ino, threading.active_count(), dict(os.environ)

    class Loud:
        def __str__(self):
            raise SystemExit("a note was read")

    from mpi4py import MPI

    MPI.COMM_WORLD.Barrier()
    before = surroundings()
    init()
    train()
    hvdsafe.step(note=Loud())
    assert hvdsafe.agree(rank == 0).out_of_data == (1,)
    hvdsafe.shutdown()
    assert surroundings() == before


def one_rank_skips_mpi_finalize():
    init()
    train()
    if rank == 1:
        wait_for("exiting")
        os._exit(0)
    atexit.register(touch, "exiting")


def only_one_rank_calls_mpi_finalize():
    import mpi4py

    mpi4py.rc.finalize = False
    init()
    train()
    if rank == 0:
        touch("exiting")
        mpi4py.MPI.Finalize()
    else:
        wait_for("exiting")


def has_its_own_out_of_range_error():
    class OutOfRangeError(Exception):
        pass

    def batches():
        yield 1
        if rank == 1:
            raise OutOfRangeError("the label is out of range")
        yield 2

    init()
    for _ in hvdsafe.iterate(batches()):
        train(1)


def raises_in_the_loop(place):
    init()
    batches = (raise_an_error() if (place, rank, index) == ("data", 1, 2) else index for index in range(5))
    for index in hvdsafe.iterate(batches):
        raise_an_error() if (place, rank, index) == ("body", 1, 2) else train(1)


def votes_in_every_way():
    def interrupt(*_):
        raise TimeoutError

    init()
    size = rank_and_size()[1]
    for pattern in range(2**size):
        agreed = hvdsafe.agree(not pattern >> rank & 1, stop=rank == size - 1)
        assert agreed.out_of_data == tuple(other for other in range(size) if pattern >> other & 1)
        assert agreed.stops == (size - 1,)
    if rank == 0:
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with contextlib.suppress(TimeoutError):
            hvdsafe.barrier("interrupted")
        touch("interrupted")
    else:
        wait_for("interrupted")
        hvdsafe.barrier("interrupted")
    assert hvdsafe.agree(rank != 1).out_of_data == (1,)


def stops_on_a_signal():
    init(stop_signal="USR1")
    tell("ready")
    loop = hvdsafe.iterate(iter(int, 1))
    steps = sum(train(1) or 1 for _ in loop)
    tell("saving after", steps, loop.epoch.stopped_by, bool(hvdsafe.agree(True)))


def works_on_request_then_hangs():
    get_going()
    train_until("go")
    _work_then_hang()


def imports_mpi4py(when):
    if when == "after init":
        init()
    from mpi4py import MPI

    init()
    assert MPI.COMM_WORLD.allreduce(1) == MPI.COMM_WORLD.size
    hvdsafe.barrier()
    hvdsafe.shutdown()
    hvdsafe.shutdown()
    init()
    hvdsafe.init(timeout="1 min")
    hvdsafe.barrier()
    train()


def uses_half_of_the_ranks_and_finalizes():
    from mpi4py import MPI

    half = MPI.COMM_WORLD.Split(rank == 0, rank)
    if rank:
        hvdsafe.init(half, backend="MPI")
        assert hvdsafe.agree(half.rank == 0).out_of_data == (1,)
    MPI.Finalize()


def restarts_itself(how):
    if "RESTARTED" not in os.environ:
        os.environ["RESTARTED"] = "1"
        if how == "python":
            os.execv(sys.executable, [sys.executable, "-u", *sys.argv])
        os.execlp("env", "env", "sleep", "1")
    block_for_ever()


main()
