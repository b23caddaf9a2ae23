"""GPU failures, played by the simulator under a real launcher. RETURNN's hung kernel is in tests/stacks."""

import pytest

from tests.jobs.harness import LIMIT, assert_ended, assert_survived, wait_for_log, without_ptrace


def on(driver, **gpu):
    return {"LD_LIBRARY_PATH": str(driver), **{f"SIMULATED_{name.upper()}": str(value) for name, value in gpu.items()}}


def test_a_hung_kernel_on_an_old_driver_with_nvml_blocked(jobs, old_driver):
    outcome = jobs.run("gpu.hangs_in_a_kernel", 0, env=on(old_driver, nvml_hangs=1))
    report = assert_ended(outcome, "gpu_hang", [0], frame="cuEventSynchronize")
    assert [context["device"] for context in report["ranks"][0]["contexts"]] == [1]
    assert "NVML does not answer" in outcome.log


def test_a_driver_that_never_answers_and_a_lost_gpu(jobs, new_driver):
    report = assert_ended(
        jobs.run("gpu.hangs_in_a_kernel", 1, "wedged", env=on(new_driver, lost=1)), "gpu_error", [0, 1]
    )  # they share it
    assert "driver does not answer" in report["why"] and "GPU is lost" in report["next"]


def test_of_two_contexts_the_gpu_of_the_hung_one_is_named(jobs, new_driver):
    outcome = jobs.run("gpu.hangs_in_a_kernel", 0, "two contexts", env=on(new_driver, host_pids=1))
    assert assert_ended(outcome, "gpu_hang", [0])["who"].endswith("GPU 0 (0000:02:00.0)")


def play(jobs, parts, env):
    return jobs.run("gpu.plays", *parts, ranks=len(parts), on="tensorflow", env=env)


@pytest.mark.slow
def test_a_rank_that_waits_in_a_process_set_is_not_blamed(jobs, new_driver):
    outcome = play(jobs, ["waits", "hung", "idle", "idle"], on(new_driver, ecc=3, hot=1))
    assert "rank 0 only waits for it" in assert_ended(outcome, "gpu_hang", [1])["why"]
    assert "3 uncorrected ECC errors, throttled by software thermal slowdown" in outcome.log


def test_a_stalled_transfer_blames_no_gpu(jobs, new_driver):
    report = assert_ended(play(jobs, ["idle", "idle", "waits", "waits"], on(new_driver, mig=1)), "network", [])
    assert report["suspects"] == [2, 3] and "points to the network" in report["why"]


@pytest.mark.slow
def test_victims_whose_driver_calls_block_are_not_blamed(jobs, new_driver):
    report = assert_ended(play(jobs, ["waits", "hung", "wedged", "cannot destroy"], on(new_driver)), "gpu_hang", [1])
    found = [(context["state"], context["compute"]) for rank in report["ranks"] for context in rank["contexts"]]
    assert found == [("pending", "idle"), ("pending", "pending"), ("blocked", "unknown"), ("pending", "idle")]


def test_cuda_synchronize_has_a_hard_deadline(jobs, new_driver):
    assert_ended(jobs.run("gpu.synchronizes", env=on(new_driver), timeout="1h"), "gpu_hang", [1])


@pytest.mark.slow
def test_busy_without_a_step_and_stacks_on_demand(jobs, new_driver):
    env = {**on(new_driver), "HOROVOD_STALL_CHECK_DISABLE": "1"}  # so that only stacks tell the ranks apart
    with jobs.start("gpu.filters_for_ever", on="tensorflow", env=env, timeout=8) as job:
        wait_for_log(job, "filtering", 2)
        dump = jobs.command("dump", "--full")
        outcome = job.finish(LIMIT)
    assert dump.returncode == 0 and "FilterDatasetOp" in dump.stdout, dump
    assert_ended(outcome, "input_stall", [1])


@pytest.mark.slow
def test_busy_without_a_step_and_without_ptrace(jobs, new_driver, no_ptrace):
    settings = {"env": on(new_driver), "launcher": without_ptrace(no_ptrace, ranks=2), "timeout": 5}
    assert_ended(jobs.run("gpu.filters_for_ever", on="tensorflow", **settings), "input_stall", [1])


def test_a_starved_and_shared_gpu_gets_one_warning_each_and_is_never_touched(jobs, new_driver):
    with jobs.start("gpu.starves_its_gpu", env=on(new_driver, use=2), warn_after=3) as job:
        wait_for_log(job, "is starved")
        wait_for_log(job, "on the same GPU")
        jobs.touch("stop")
        outcome = job.finish(LIMIT)
    assert_survived(outcome, jobs)
    assert outcome.log.count("is starved") == outcome.log.count("on the same GPU") == 1
    assert "2% busy with 16000 MiB" in outcome.log and "It waits for input" in outcome.log


def test_an_illegal_address_is_quoted_and_not_its_echoes(jobs, new_driver):
    outcome = jobs.run("gpu.aborts_after_an_illegal_address", env=on(new_driver), timeout="1h")
    report = assert_ended(outcome, "gpu_error", [1], status=134)
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in report["why"] and "CUDNN" not in report["why"]
    assert "batch=17, file=odd.hdf" in report["where"] and "degenerate batch" in report["next"]


@pytest.mark.parametrize("found_by", ["the log", "step"])
def test_a_sticky_error_needs_no_deadline(jobs, new_driver, found_by):
    outcome = jobs.run(
        "gpu.gets_a_sticky_error", found_by, env=on(new_driver), timeout="1h", sync_steps=found_by == "step"
    )
    report = assert_ended(outcome, "gpu_error", [0])
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in report["why"] and "batch=17" in report["where"]


@pytest.mark.parametrize(
    ("last_line", "advice"),
    [
        ("F ./tensorflow/statusor.h:212] Non-OK-status: could not find cuptiSubscribe in libcupti", "dmesg"),
        ("E xla/cuda_dnn.cc:459] Could not create cudnn handle: CUDNN_STATUS_ALLOC_FAILED", "4242424 holds 9000 MiB"),
    ],
    ids=["harmless", "the cause"],
)
def test_out_of_memory(jobs, new_driver, last_line, advice):
    settings = {"env": on(new_driver), "timeout": "1h", "warn_after": 1}
    with jobs.start("gpu.runs_out_of_memory_then_aborts", last_line, **settings) as job:
        wait_for_log(job, "on the same GPU")  # so NVML is up
        jobs.touch("crash")
        report = assert_ended(job.finish(LIMIT), "crash", [0], status=134)
    assert last_line in report["why"] and "OUT_OF_MEMORY" not in report["why"] and advice in report["next"]
