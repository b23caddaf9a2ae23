"""Programs with a CUDA context on the simulated driver."""

import ctypes
import os
import sys

from common import init, main, rank, train, train_until

import hvdsafe
from hvdsafe.drill.faults import block_for_ever, compute

PREFIX = "2020-06-03 11:02:11.1: "
ILLEGAL_ADDRESS = (
    "E tensorflow/stream_executor/cuda/cuda_driver.cc:1000] could not synchronize on CUDA context: "
    "CUDA_ERROR_ILLEGAL_ADDRESS :: No stack trace available"
)
OUT_OF_MEMORY = (
    "I tensorflow/stream_executor/cuda/cuda_driver.cc:763] failed to allocate 10.91G from device: "
    "CUDA_ERROR_OUT_OF_MEMORY: out of memory"
)
ILLEGAL_ADDRESS_CODE = 700
cuda = ctypes.CDLL("libcuda.so.1")
os.environ.update(SIMULATED_RANK=str(os.getpid()), SIMULATED_DUMP=f"dump-of-{rank}")


def counter(name):
    return ctypes.c_int.in_dll(cuda, f"simulated_{name}").value


def log(line):
    os.write(2, f"{PREFIX}{line}\n".encode())


def start_cuda(devices=(1,)):
    cuda.cuInit(0)
    for device in devices:
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), device)


def get_going(devices=(1,)):
    init()
    start_cuda(devices)
    train()


def trains(order=""):
    if order == "CUDA first":
        start_cuda()
    get_going()


def hangs_in_a_kernel(on, oddity=""):
    get_going((1, 0) if oddity == "two contexts" else (1,))
    if rank == int(on):
        if oddity == "wedged":
            cuda.simulate_blocking(b"cu")
        cuda.simulate_wait_for_hung_kernel(1)
    train()


def plays(*parts):
    """One part for each rank. Those that are not idle have begun an allreduce, as a process set of their own."""
    import horovod.tensorflow as hvd
    import tensorflow as tf

    busy = hvd.ProcessSet([number for number, part in enumerate(parts) if part != "idle"])
    init(process_sets=[busy] if "idle" in parts else None)
    start_cuda()
    train()

    @tf.function
    def step():
        # The collective is negotiated, then each of its ranks waits for its GPU.
        total = hvd.allreduce(tf.ones(1), process_set=busy if "idle" in parts else hvd.global_process_set)
        return tf.py_function(lambda _: block_for_ever(), [total], tf.float32)

    if parts[rank] == "wedged":
        cuda.simulate_blocking(b"cu")
    if parts[rank] == "cannot destroy":
        cuda.simulate_blocking(b"cuEventDestroy")
    if parts[rank] != "idle":
        cuda.simulate_kernel(1, parts[rank] == "hung", 600_000)
        step()
    train()


def all_wait_for_their_gpus():
    get_going()
    cuda.simulate_kernel(1, False, 600_000)
    block_for_ever()


def faults_in_a_kernel(ending):
    get_going()
    if rank == 1:
        cuda.simulate_error(1, ILLEGAL_ADDRESS_CODE)
        if ending == "raises":
            raise RuntimeError("cudaEventSynchronize failed: an illegal memory access was encountered")
        log(ILLEGAL_ADDRESS)
        os.abort()
    train()


def synchronizes():
    get_going()
    cuda.simulate_kernel(1, False, 600_000 if rank == 1 else 100)
    hvdsafe.cuda_synchronize(2)
    train()


def filters_for_ever():
    import horovod.tensorflow as hvd
    import tensorflow as tf

    get_going()

    def announce(x):
        tf.print("filtering", output_stream=sys.stdout)
        return x

    zero = tf.data.Dataset.range(1)
    endless = iter(zero.map(announce).concatenate(zero.repeat()).filter(lambda x: x >= rank))
    step = tf.function(lambda first: hvd.allreduce(tf.constant(0) if first else tf.cast(next(endless), tf.int32)))
    step(True)
    step(False)


def starves_its_gpu():
    def batches():
        while not os.path.exists("stop"):
            yield compute(0.1)

    get_going()
    for _ in hvdsafe.iterate(batches()):
        train(1)
    assert counter("gpu_touches") == 0 and counter("contexts_created") == counter("inits") == 1


def aborts_after_an_illegal_address():
    get_going()
    hvdsafe.step(batch=17, file="odd.hdf")
    if rank == 1:
        log(ILLEGAL_ADDRESS)
        log("E tensorflow/stream_executor/cuda/cuda_event.cc:29] Error polling: CUDA_ERROR_LAUNCH_FAILED")
        log("F tensorflow/stream_executor/cuda/cuda_dnn.cc:194] Check failed: status == CUDNN_STATUS_SUCCESS (7 vs. 0)")
        os.abort()
    train()


def gets_a_sticky_error(found_by):
    get_going()
    hvdsafe.step(batch=17)
    if rank == 0:
        cuda.simulate_error(1, ILLEGAL_ADDRESS_CODE)
        if found_by == "the log":
            log(ILLEGAL_ADDRESS)
            block_for_ever()
        hvdsafe.step(batch=18)
    train()


def runs_out_of_memory_then_aborts(last_line):
    get_going()
    log(OUT_OF_MEMORY)
    train_until("crash")
    if rank == 0:
        log(last_line)
        os.abort()
    train()


main()
