"""Programs that die or hang, on any backend."""

import atexit
import multiprocessing
import os
import queue
import signal
import socket
import struct
import subprocess
import sys
import threading
import time

from common import fault, get_going, init, main, rank, tell, train, train_until, wait_for

import hvdsafe
from hvdsafe.drill.faults import (
    block_at_exit,
    block_for_ever,
    hold_the_gil,
    raise_an_error,
    read_a_null_pointer,
    step_for_ever,
)


def start_detached_child():
    subprocess.Popen(["sleep", "600"], start_new_session=True)


def fails(name, on="1"):
    get_going()
    if rank == int(on):
        fault(name)()
    train()


def hangs_and_is_ended_on_request():
    hvdsafe.on_abort(lambda _: (tell("wrapping up"), wait_for("go")))
    fails("block_for_ever")


def fails_on_request(name):
    get_going()
    train_until("hang")
    hvdsafe.step(file="[bold]x")
    if rank == 1:
        fault(name)()
    train()


def blocks_with_descendants():
    init()
    start_detached_child()
    subprocess.run("setsid sleep 600 &", shell=True, check=True)
    subprocess.Popen(["sleep", "600"], start_new_session=True, env={})
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            time.sleep(600)
        os._exit(0)
    train()
    hvdsafe.step(file="part\n\x1b[31m7")
    if rank == 1:
        block_for_ever()
    train()


def holds_the_gil_beside_500_threads():
    get_going()
    for _ in range(500):
        threading.Thread(target=block_for_ever, daemon=True).start()
    train()
    hold_the_gil()


def others_wait_in_mpi4py(name):
    get_going()
    from mpi4py import MPI

    MPI.COMM_WORLD.allreduce(1)  # the first holds the GIL, so without ptrace nothing could show where the rank is
    if rank == 0:
        fault(name)()
    MPI.COMM_WORLD.allreduce(1)


def loader_thread_dies():
    get_going()
    batches = queue.Queue()
    threading.Thread(target=raise_an_error if rank == 0 else lambda: batches.put(1), name="loader").start()
    while batches.empty():  # polling is no sign of life
        time.sleep(0.05)
    train()


def loader_process_dies():
    get_going()
    batches = multiprocessing.Queue()
    multiprocessing.Process(target=raise_an_error if rank == 1 else lambda: batches.put(1)).start()
    for _ in hvdsafe.iterate(iter(batches.get, None)):
        train()


def loader_forks_a_child_that_unwinds():
    def batches():
        if rank == 1:
            if os.fork() == 0:
                raise SystemExit
            block_for_ever()
        yield 1

    get_going()
    try:
        list(hvdsafe.iterate(batches()))
    except SystemExit:
        os._exit(0)


def sleep_uninterruptibly():
    # The caller of posix_spawn is in state D until its child has opened this pipe, which nobody writes to.
    os.mkfifo("pipe")
    os.posix_spawn("/bin/true", ["true"], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, "pipe", os.O_RDONLY, 0)])


def sleeps_on_a_disk():
    get_going()
    if rank == 1:
        sleep_uninterruptibly()
    train()


def enters_another_barrier():
    init()
    hvdsafe.barrier("save" if rank == 1 else "epoch")


def loop_for_ever():
    while True:
        pass


def blocks_when_told():
    get_going()
    train_until("go")
    fault("block_for_ever")()


def misses_a_deadline(name):
    init()
    hvdsafe.barrier()
    if rank == 1:
        loop_for_ever() if name == "loop_for_ever" else fault(name)()
    hvdsafe.agree(True, timeout=2) if name == "block_for_ever" else hvdsafe.barrier("epoch", timeout="2s")


def overstays_an_outer_section():
    get_going()
    if rank == 0:
        with hvdsafe.section("upload", timeout=2), hvdsafe.section("part", timeout="1h"):
            step_for_ever()
    train()


def overstays_the_200th_section():
    get_going()
    opened = [hvdsafe.section(f"part {number}", timeout=1 if number == 199 else "1h") for number in range(300)]
    for section in opened:
        section.__enter__()
    block_for_ever()


def raises_while_peers_retry():
    init()
    threading.Thread(target=block_for_ever).start()
    train()
    if rank == 1:
        raise_an_error()
    while True:
        try:
            train()
        except Exception as error:  # noqa: BLE001 - as such programs do
            tell("retrying after", type(error).__name__)
            time.sleep(0.01)


def raises_under_another_excepthook():
    atexit.register(tell, "cleaned up", rank)
    init()
    sys.excepthook = sys.__excepthook__
    train()
    if rank == 0:
        raise_an_error()
    train()


def loses_a_connection_to_its_data():
    get_going()
    if rank == 1:
        with socket.create_server(("127.0.0.1", 0)) as server:
            client = socket.create_connection(server.getsockname())
            with server.accept()[0] as connection:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            client.recv(1)
    train()


def dies(name, on):
    init()
    start_detached_child()
    train()
    if rank == int(on):
        os.abort() if name == "abort" else fault(name)()
    train()


def is_killed_while_the_others_are_outside_mpi():
    """Inside it they would abort, and the job's status would be a matter of chance."""
    get_going()
    if rank == 0:
        wait_for("go")
        fault("get_killed")()
    wait_for("never")


def is_still_loading():
    hvdsafe.protect()
    tell("ready")
    wait_for("never")


def crashes_long_after_a_handled_sighup():
    get_going()
    signal.signal(signal.SIGHUP, lambda *_: tell("reloading"))  # after MPI, whose UCX takes this signal
    os.kill(os.getpid(), signal.SIGHUP)
    for _ in range(50):
        train(1)
        time.sleep(0.03)
    if rank == 1:
        read_a_null_pointer()
    train()


def crash_in_the_child():
    read_a_null_pointer()


def dies_after_its_child_crashed(name):
    get_going()
    if rank == 1:
        child = multiprocessing.Process(target=crash_in_the_child)
        child.start()
        child.join()
    train()
    if rank == 1:
        fault(name)()
    train()


def leaves(status):
    get_going()
    if rank == 0:
        sys.exit(int(status))
    train()


def init_never_returns():
    from mpi4py import MPI

    init(comm=[MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Dup()][rank])  # each waits on another communicator


def never_exits(registers):
    if rank == 1 and registers == "before init":
        block_at_exit()
    init()
    if rank == 1 and registers == "after init":
        block_at_exit()
    train()


def fails_after_the_others_have_finished(how, finishes):
    get_going()
    if rank == 1:
        wait_for("fail")
        if how == "aborts":
            hvdsafe.abort("the checkpoint is corrupt")
        raise_an_error()
    elif finishes == "by itself":
        tell("finalizing")
        sys.modules["mpi4py.MPI"].Finalize()
    else:
        atexit.register(tell, "finalizing")


def aborts_with_callbacks():
    init()
    hvdsafe.on_abort(block_for_ever)
    hvdsafe.on_abort(raise_an_error)
    hvdsafe.on_abort(lambda abort: tell("told", rank, abort.cause, os.path.exists(abort.report)))
    hvdsafe.barrier()
    if rank == 1:
        hvdsafe.abort("the loss is NaN")
    train()


def trains_until_interrupted():
    init()
    start_detached_child()
    train()
    tell("ready")
    train_until("never")


def hangs_after_a_huge_note():
    get_going()
    hvdsafe.step(seed=10**6000, epoch=7)
    block_for_ever()


def hangs_after_many_inits():
    def resources():
        return len(os.listdir("/proc/self/fd")), threading.active_count(), len(os.listdir("/proc/self/task"))

    counts = []
    for _ in range(22):
        init()
        train(1)
        counts.append(resources())
        hvdsafe.shutdown()
    init()
    train()
    tell("grew by", *(last - early for early, last in zip(counts[2], counts[-1])))
    block_for_ever()


def hangs_beside_an_unreadable_process():
    """Reading its environment blocks, as for a process in a wedged driver."""
    get_going()
    os.mkfifo("environ")
    stranger = subprocess.Popen(["sleep", "600"])
    subprocess.run(["mount", "--bind", "environ", f"/proc/{stranger.pid}/environ"], check=True)
    block_for_ever()


def retried(name):
    tell("blamed so far:", os.environ["HVDSAFE_BLAMED_HOSTS"] or "none")
    init(dir="elsewhere")
    train()
    if name != "once":
        fault(name)()
    elif os.environ["HVDSAFE_ATTEMPT"] == "1":
        block_for_ever()


main()
