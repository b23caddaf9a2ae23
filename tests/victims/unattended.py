"""Jobs that stall, slow down or fail while nobody looks."""

import contextlib
import os
import signal
import sys
import time

import common
from common import rank, tell, train

import hvdsafe
from hvdsafe.drill.faults import block_for_ever


def stalls_until(path):
    common.get_going()
    if rank == 1:
        with hvdsafe.section("$(touch injected); `touch injected`"):
            while not os.path.exists(path):
                signal.sigtimedwait([], 0.2)
    train()


def catches_an_exit_and_stalls_until(path):
    common.get_going()
    with contextlib.suppress(SystemExit):
        sys.exit(3)
    train()
    while rank == 1 and not os.path.exists(path):
        signal.sigtimedwait([], 0.2)
    common.train_until("done")


def hangs():
    common.get_going()
    if rank == 1:
        block_for_ever()
    train()


def saves_and_trains_until(path):
    hvdsafe.rescue(lambda _: common.touch("saved"))
    common.get_going()
    common.train_until(path)


def hangs_with_a_config(url):
    common.init(config={"hvdsafe_notify": url, "hvdsafe_name": "@channel <run 7>"})
    train()
    if rank == 1 and os.environ["HVDSAFE_ATTEMPT"] == "1":
        block_for_ever()
    train()


def is_killed(victim):
    common.get_going()
    train()
    if rank == int(victim):
        os.kill(os.getpid(), signal.SIGKILL)
    train()


def is_slow_until(cured, stop):
    common.get_going()
    while hvdsafe.agree(not os.path.exists(stop)):
        time.sleep(0.06 if rank == 1 and not os.path.exists(cured) else 0.01)
        hvdsafe.step()


def _fail(how):
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "raise":
        raise RuntimeError("a bad batch")
    block_for_ever()


def is_rescued(how, *troubles):
    """Rank 0 fails. `troubles` says what the function does on rank 1, 2 and so on."""

    def save():
        trouble = troubles[rank - 1] if rank <= len(troubles) else ""
        if trouble == "raises":
            raise OSError("the disk is full")
        if trouble == "idles":
            return None
        if trouble == "returns the folder of its log":
            os.makedirs("out", exist_ok=True)
            common.touch("out/train.log")
            return "out"
        time.sleep(3600 if trouble == "hangs" else 1.5)  # longer than Open MPI leaves the peers of a dead rank
        common.touch(f"saved-by-{rank}")
        return f"saved-by-{rank}"

    hvdsafe.rescue(save, timeout=3)
    hvdsafe.on_abort(lambda: (time.sleep(1.5), common.touch(f"called-back-{rank}")))
    common.get_going()
    if rank == 0:
        _fail(how)
    train()


def fails_before_the_first_step():
    hvdsafe.rescue(lambda: common.touch("saved"))
    common.init()
    if rank == 0:
        _fail("raise")
    train()


def saves_with_a_collective():
    from mpi4py import MPI

    def save():
        if rank == 1:
            hvdsafe.barrier("saved")
        MPI.COMM_WORLD.Barrier()

    hvdsafe.rescue(save)
    common.get_going()
    if rank == 0:
        block_for_ever()
    train()


def updates_layers_in_mpi4py():
    from mpi4py import MPI

    hvdsafe.rescue(lambda: common.touch("saved"))
    common.get_going()
    MPI.COMM_WORLD.allreduce(1)
    if rank == 1:
        block_for_ever()
    MPI.COMM_WORLD.allreduce(1)


def updates_as_gradients_come(takes_argument):
    import horovod.tensorflow as hvd
    import tensorflow as tf

    def note(rescue):
        common.touch(f"saved-whole-{rescue.is_whole_step}")

    hvdsafe.init()
    hvdsafe.rescue(note if takes_argument == "yes" else lambda: common.touch("saved"))
    weight = tf.Variable([1.0, 2.0])
    for step in range(5):
        weight.assign_sub(weight * 0.1 * rank)
        if (rank, step) == (1, 3):
            block_for_ever()
        weight.assign(hvd.allreduce(weight))
        hvdsafe.step()


def averages_after_a_local_step():
    import horovod.tensorflow as hvd
    import tensorflow as tf

    @tf.function
    def train_step():
        weight.assign_add(1.0 + rank)
        weight.assign(hvd.allreduce(weight))

    hvdsafe.init()
    hvdsafe.rescue(lambda: common.touch("saved"))
    weight = tf.Variable(0.0)
    for step in range(5):
        if (rank, step) == (1, 3):
            block_for_ever()
        train_step()


def spoils_the_checkpoint(how):
    import horovod.tensorflow as hvd
    import tensorflow as tf

    hvdsafe.init()
    weight = tf.Variable(1.0)
    checkpoint = tf.train.Checkpoint(weight=weight)
    hvdsafe.rescue(hvdsafe.savers.checkpoint(checkpoint, "saved"))
    if rank == 0:
        checkpoint.save("saved/good")
    for _ in range(3):
        weight.assign(hvd.allreduce(weight * float("inf" if how == "inf" else 1)))
    if rank == 0:
        hvdsafe.abort(how)
    hvd.broadcast_variables([weight], 0) if how == "broadcast" else hvdsafe.barrier()


def counts_in_a_compiled_step():
    import horovod.tensorflow as hvd
    import tensorflow as tf

    @tf.function
    def train_step():
        count.assign_add(1)
        weight.assign_add(hvd.allreduce(weight) * 0 + 1)

    hvd.init()
    count, weight = tf.Variable(0), tf.Variable(0.0)
    hvdsafe.rescue(hvdsafe.savers.checkpoint(tf.train.Checkpoint(count=count, weight=weight), "saved"))
    for step in range(9):
        if (rank, step) == (0, 5):
            _fail("kill")
        train_step()


def prints_until(path):
    common.get_going()
    while hvdsafe.agree(not os.path.exists(path)):
        if rank == 1 and os.path.exists("print"):
            os.remove("print")
            print("loss " * 200_000, flush=True)
            common.touch("printed")
        time.sleep(0.02)


def counts_signals():
    received = []
    signal.signal(signal.SIGUSR1, lambda *_: received.append(1))
    common.get_going()
    while hvdsafe.agree(not os.path.exists("stop")):
        time.sleep(0.02)
        if received:
            common.touch(f"signalled-{rank}")
    tell(f"rank {rank} got {len(received)}")
    hvdsafe.shutdown()
    sys.exit(3)


if __name__ == "__main__":
    common.main()
