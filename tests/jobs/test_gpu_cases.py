"""GPU failures, played by stand-in drivers under a real launcher. RETURNN's hung kernel is in test_returnn.py."""

import pytest

from tests.jobs.harness import LIMIT, assert_ended, assert_survived, wait_for_log

WITH_CONTEXT = """
    cuda = ctypes.CDLL("libcuda.so.1")
    cuda.cuInit(0)
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 1)
    counter = lambda name: ctypes.c_int.in_dll(cuda, "standin_" + name).value
    log = lambda line: os.write(2, line.encode() + b"\\n")
    hvdsafe.init()
    train()
"""
STEP_WITH_NCCL = """
    @tf.function
    def step():
        # The collective is negotiated, then every rank waits for its GPU.
        return tf.py_function(lambda _: block_for_ever(), [hvd.allreduce(tf.ones(1))], tf.float32)

    cuda.standin_launch(1, rank in HUNG_KERNELS, 600_000)
    step()
"""
ILLEGAL_ADDRESS = "2020-06-03 11:02:11.1: E tensorflow/stream_executor/cuda/cuda_driver.cc:1000] could not synchronize on CUDA context: CUDA_ERROR_ILLEGAL_ADDRESS :: No stack trace available"  # noqa: E501
OUT_OF_MEMORY = "2020-06-03 11:02:11.1: I tensorflow/stream_executor/cuda/cuda_driver.cc:763] failed to allocate 10.91G from device: CUDA_ERROR_OUT_OF_MEMORY: out of memory"  # noqa: E501


def on(driver, **gpu):
    return {"LD_LIBRARY_PATH": str(driver), **{f"STANDIN_{name.upper()}": str(value) for name, value in gpu.items()}}


def test_a_hung_kernel_on_an_old_driver_with_nvml_blocked(jobs, old_driver):
    script = "cuda.standin_hang_in_kernel(1) if rank == 0 else train()"
    outcome = jobs.run(WITH_CONTEXT, script, env=on(old_driver, nvml_hangs=1))
    report = assert_ended(outcome, "gpu_hang", [0], frame="cuEventSynchronize")
    assert [context["device"] for context in report["ranks"][0]["contexts"]] == [1]
    assert "NVML does not answer" in outcome.log


def test_a_driver_that_never_answers_and_a_lost_gpu(jobs, new_driver):
    script = "(cuda.standin_wedge(), cuda.standin_hang_in_kernel(1)) if rank == 1 else train()"
    report = assert_ended(jobs.run(WITH_CONTEXT, script, env=on(new_driver, lost=1)), "gpu_hang", [1])
    assert "driver does not answer" in report["why"] and "GPU is lost" in report["next"]


def test_no_gpu_is_named_on_a_guess(jobs, new_driver):
    script = "cuda.standin_hang_in_kernel(1) if rank == 0 else train()"
    second_context = "cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)\n"
    both = WITH_CONTEXT.replace("hvdsafe.init()", second_context + "    hvdsafe.init()")
    outcome = jobs.run(both, script, env=on(new_driver))
    assert assert_ended(outcome, "gpu_hang", [0])["who"].endswith("CUDA device 1")
    assert "one of 2 that the rank has opened" in outcome.log


def test_every_context_is_pending_but_one_compute_stream(jobs, new_driver):
    outcome = jobs.run(WITH_CONTEXT, "HUNG_KERNELS = [1]\n", STEP_WITH_NCCL, ranks=3, env=on(new_driver, ecc=3, hot=1))
    assert_ended(outcome, "gpu_hang", [1])
    assert "3 uncorrected ECC errors, throttled by software thermal slowdown" in outcome.log


def test_when_all_wait_in_nccl_no_culprit_is_invented(jobs, new_driver):
    outcome = jobs.run(WITH_CONTEXT, "HUNG_KERNELS = []\n", STEP_WITH_NCCL, env=on(new_driver, mig=1))
    report = assert_ended(outcome, "unknown", [])
    assert report["suspects"] == [0, 1] and "waits in NCCL" in report["why"]


def test_cuda_synchronize_has_a_hard_deadline(jobs, new_driver):
    script = """
        cuda.standin_launch(1, False, 600_000 if rank == 1 else 100)
        hvdsafe.cuda_synchronize(2)
        train()
    """
    assert_ended(jobs.run(WITH_CONTEXT, script, env=on(new_driver), timeout="1h"), "gpu_hang", [1])


def test_busy_without_a_step_and_stacks_on_demand(jobs, new_driver):
    script = """
        endless = iter(tf.data.Dataset.range(1).repeat().filter(lambda x: x >= rank))
        step = tf.function(lambda first: hvd.allreduce(tf.constant(0) if first else tf.cast(next(endless), tf.int32)))
        step(True)
        tell("ready")
        step(False)
    """
    with jobs.start(WITH_CONTEXT, script, env=on(new_driver), timeout=8, warn_after=1) as job:
        wait_for_log(job, "no progress")
        dump = jobs.command("dump", "--full")
        outcome = job.finish(LIMIT)
    assert dump.returncode == 0 and "FilterDatasetOp" in dump.stdout, dump
    assert_ended(outcome, "input_stall", [1])


def test_a_starved_and_shared_gpu_gets_one_warning_each_and_is_never_touched(jobs, new_driver):
    script = """
        def batches():
            while not os.path.exists("stop"):
                yield compute(0.1)

        for _ in hvdsafe.iterate(batches()):
            train(1)
        assert counter("gpu_touches") == 0 and counter("contexts_created") == counter("inits") == 1
    """
    with jobs.start(WITH_CONTEXT, script, env=on(new_driver, use=2), warn_after=3) as job:
        wait_for_log(job, "is starved")
        wait_for_log(job, "on the same GPU")
        (jobs.folder / "stop").touch()
        outcome = job.finish(LIMIT)
    assert_survived(outcome, jobs)
    assert outcome.log.count("is starved") == outcome.log.count("on the same GPU") == 1
    assert "2% busy with 16000 MiB" in outcome.log and "It waits for input" in outcome.log


def test_an_illegal_address_is_quoted_and_not_its_echoes(jobs, new_driver):
    script = f"""
        hvdsafe.step(batch=17, file="odd.hdf")
        if rank == 1:
            log({ILLEGAL_ADDRESS!r})
            log("2020-06-03 11:02:11.2: E tensorflow/stream_executor/cuda/cuda_event.cc:29] Error polling: CUDA_ERROR_LAUNCH_FAILED")
            log("2020-06-03 11:02:11.3: F tensorflow/stream_executor/cuda/cuda_dnn.cc:194] Check failed: status == CUDNN_STATUS_SUCCESS (7 vs. 0)")
            os.abort()
        train()
    """  # noqa: E501
    report = assert_ended(
        jobs.run(WITH_CONTEXT, script, env=on(new_driver), timeout="1h"), "gpu_error", [1], status=134
    )
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in report["why"] and "CUDNN" not in report["why"]
    assert "batch=17, file=odd.hdf" in report["where"] and "degenerate batch" in report["next"]


@pytest.mark.parametrize("finds_it", [f"log({ILLEGAL_ADDRESS!r}); block_for_ever()", "hvdsafe.step(batch=18)"])
def test_a_sticky_error_needs_no_deadline(jobs, new_driver, finds_it):
    script = f"""
        hvdsafe.step(batch=17)
        if rank == 0:
            cuda.standin_illegal_address(1)
            {finds_it}
        train()
    """
    outcome = jobs.run(WITH_CONTEXT, script, env=on(new_driver), timeout="1h", sync_steps="step" in finds_it)
    report = assert_ended(outcome, "gpu_error", [0])
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in report["why"] and "batch=17" in report["where"]


@pytest.mark.parametrize(
    ("last_line", "advice"),
    [
        ("F ./tensorflow/statusor.h:212] Non-OK-status: could not find cuptiSubscribe in libcupti", "dmesg"),
        ("E xla/cuda_dnn.cc:459] Could not create cudnn handle: CUDNN_STATUS_ALLOC_FAILED", "4242424 holds 9000 MiB"),
    ],
    ids=["harmless", "the cause"],
)  # fmt: skip
def test_out_of_memory(jobs, new_driver, last_line, advice):
    script = f"""
        log({OUT_OF_MEMORY!r})
        train_until("crash")
        (log({last_line!r}), os.abort()) if rank == 0 else train()
    """
    with jobs.start(WITH_CONTEXT, script, env=on(new_driver), timeout="1h", warn_after=1) as job:
        wait_for_log(job, "on the same GPU")  # so NVML is up
        (jobs.folder / "crash").touch()
        report = assert_ended(job.finish(LIMIT), "crash", [0], status=134)
    assert last_line in report["why"] and "OUT_OF_MEMORY" not in report["why"] and advice in report["next"]
