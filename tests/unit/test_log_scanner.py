import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdsafe.monitor.watch.log_scanner import LogScanner

STALL = b"""[2024-01-01 10:00:00.1: W horovod/common/stall_inspector.cc:107] One or more tensors were submitted
%s ranks:
1: [a, b]
2!: [a, b ...]
4: [c]
5 epochs to go
"""
ILLEGAL = {
    "1.x": "2019-01-01 10:00:00.1: E tensorflow/stream_executor/cuda/cuda_event.cc:48] Error polling for event status: "
    "failed to query event: CUDA_ERROR_ILLEGAL_ADDRESS",
    "2.x": "E0000 00:00:1700000000.1 12 gpu_timer.cc:156] INTERNAL: CUDA error: CUDA_ERROR_ILLEGAL_ADDRESS",
    "runtime": "F ./tensorflow/core/kernels/a.h:1] Non-OK-status: Internal: an illegal memory access was encountered",
}
HARMLESS = [
    "E external/local_xla/xla/stream_executor/cuda/cuda_dnn.cc:9261] Unable to register cuDNN factory",
    "E tensorflow/stream_executor/cuda/cuda_driver.cc:271] failed call to cuInit: CUDA_ERROR_UNKNOWN: unknown error",
    "E tensorflow/stream_executor/cuda/cuda_driver.cc:924] failed to allocate 11G: CUDA_ERROR_OUT_OF_MEMORY",
    "W tensorflow/tsl/framework/bfc_allocator.cc:296] Allocator (GPU_0_bfc) ran out of memory trying to allocate 2GiB",
]
FATAL = "2019-01-01 10:00:00.2: F tensorflow/core/common_runtime/gpu/gpu_event_mgr.cc:274] Unexpected Event status: 1"


def hear(*lines, progress_at=0.0):
    log_scanner = LogScanner()
    for at, line in enumerate(lines):
        log_scanner.feed(line.encode() + b"\n", at / 1000, 0.0)
    return log_scanner.last_words(progress_at)


@given(st.sampled_from([b"Missing", b"Stalled"]), st.integers(1, 200))
def test_the_stall_warning_in_any_chunks(heading, size):
    text, log_scanner = STALL % heading, LogScanner()
    for start in range(0, len(text), size):
        log_scanner.feed(text[start : start + size], 7.0, 0.0)
    assert (log_scanner.stall(), log_scanner.stall_at) == ((("1-2", "a, b"), ("4", "c")), 7.0)


@pytest.mark.parametrize("first", ILLEGAL.values(), ids=ILLEGAL)
def test_the_first_fatal_error_outlasts_a_flood_of_echoes(first):
    words = hear(*HARMLESS * 20, first, *["E a.cc:1] failed: CUDA_ERROR_LAUNCH_FAILED"] * 500, FATAL)
    assert words.gpu_fault and first.endswith(words.quote)


def test_harmless_notices_are_never_the_cause():
    assert hear(*HARMLESS).quote == ""
    words = hear(*HARMLESS, FATAL)
    assert words.quote.startswith("F tensorflow") and not words.out_of_memory and not words.gpu_fault


def test_source_in_a_traceback_is_no_error():
    source = '    retry(unless="an illegal memory access was encountered")'
    words = hear("Traceback (most recent call last):", '  File "a.py", line 1', source, "KeyError: 1")
    assert not words.gpu_fault and not words.quote


def test_an_error_that_the_rank_outlived_is_not_the_cause():
    assert hear(ILLEGAL["1.x"], progress_at=100.0).quote == ""


def test_only_the_latest_crash_dump_counts_and_only_for_a_death_just_after_it():
    log_scanner = LogScanner()
    for at, function in ((10.0, b"child"), (50.0, b"rank")):
        log_scanner.feed(b'Fatal Python error: Segmentation fault\n  File "a.py", line 1 in %s\n' % function, at, 0.0)
    assert log_scanner.crash_dump(50.1).endswith("in rank") and "child" not in log_scanner.crash_dump(50.1)
    assert log_scanner.crash_dump(90.0) == ""


def test_only_a_new_count_of_a_shuffle_buffer_counts():
    log_scanner, line = (
        LogScanner(),
        b"I shuffle_dataset_op.cc:422] Filling up shuffle buffer (this may take a while): ",
    )
    for chunk in (line + b"10 of 900\n", line + b"10 of 900\n", line + b"2", b"5 of 900\n"):
        log_scanner.feed(chunk, 0.0, 0.0)
    assert log_scanner.shuffle_reports == 2
