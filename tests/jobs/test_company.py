"""Jobs with trackers, loggers, timers and loaders beside the training thread. `make soak` mixes them at random."""

import contextlib
import json
import re

import pytest

from hvdsafe.drill.launch import local_launcher
from tests.jobs.harness import LIMIT, assert_ended, assert_survived, victim, wait_for_log, wait_until
from tests.jobs.surroundings import AS_PROCESS_1, OVER_TCP, can_make_containers, loaded_cpus

slow = pytest.mark.slow
MANY = "tensorboard+sampler+logger+tqdm+timer+heartbeat+idle_workers+section+timed_section+native_poller"


@pytest.fixture
def start(jobs, surroundings):
    def start(events, ranks="0", company=f"{MANY},logger", **settings):
        return jobs.start("accompanied.runs", events, ranks, company, env=surroundings, **settings)

    return start


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("stuck", "stuck"),
        ("spin_on_a_lock", "stuck"),
        pytest.param("input_stall", "input_stall", marks=slow),
        pytest.param("take_a_lock_twice", "stuck", marks=slow),
        pytest.param("receive_nothing", "stuck", marks=slow),
        pytest.param("await_a_sleeping_child", "stuck", marks=slow),
        pytest.param("spin_in_cuda", "gpu_hang", marks=slow),
        pytest.param("exit_timeout", "exit_timeout", marks=slow),
    ],
)
def test_company_hides_no_hang(run, fault, cause):
    assert "no sign of life" in assert_ended(run(fault, exit_timeout=3), cause, [0])["why"]


@slow
def test_wandb_and_a_service_thread_that_spins_hide_no_hang_on_horovod(run):
    assert_ended(run("stuck", "1", "native_spinner,wandb+native_spinner", on="tensorflow"), "stuck", [1])


def test_a_rank_that_is_process_1_is_not_kept_alive_by_the_helpers_that_it_adopts(run):
    if not can_make_containers():
        pytest.skip("needs the right to make namespaces")
    outcome = run("sleep", company="logger+heartbeat,", launcher=[*local_launcher(2), *AS_PROCESS_1])
    assert "pid 1" in assert_ended(outcome, "stuck", [0])["who"]


@pytest.mark.parametrize(
    "wrapper",
    [OVER_TCP, AS_PROCESS_1, [*AS_PROCESS_1, "sh", "-c", '"$@"; exit $?', "init"]],
    ids=["on the host", "as process 1", "below a container's init"],
)
def test_a_rank_that_is_ended_after_its_peer_does_not_change_the_status(run, wrapper):
    if wrapper != OVER_TCP and not can_make_containers():
        pytest.skip("needs the right to make namespaces")
    assert_ended(run("sleep", company=",many_children", launcher=[*local_launcher(2), *wrapper]), "stuck", [0])


def test_trackers_that_start_slowly_hide_no_hang_before_init(jobs, surroundings):
    program = victim("accompanied.runs", "init_timeout", "1", ",slow_starters")
    outcome = jobs.run_program("-m", "hvdsafe", "run", *program, env=surroundings, startup_timeout=6)
    assert_ended(outcome, "init_timeout", [1])


@pytest.mark.parametrize(
    ("work", "is_loaded", "signs"),
    [
        ("native,await_an_upload", False, ["computing in native code", "sending"]),
        pytest.param("native_pool,download,join_a_writer", True, ["native code", "receiving", "writing"], marks=slow),
        pytest.param(
            "prefetch,await_a_downloading_child,run_many_threads", False, ["reading", "receiving"], marks=slow
        ),
        pytest.param("run_many_commands,tear_down_slowly", True, ["is running", "in native code"], marks=slow),
    ],
)
def test_awaited_work_is_seen_among_the_company(jobs, start, work, is_loaded, signs):
    with start(work, exit_timeout=2.5, timeout=2.5 if is_loaded else 1.5) as job:
        wait_for_log(job, "event:")
        with loaded_cpus() if is_loaded else contextlib.nullcontext():
            outcome = job.finish(LIMIT)
    assert_survived(outcome, jobs)
    assert all(sign in jobs.debug_log.read_text() for sign in signs)


@pytest.mark.parametrize(
    ("loop", "sign"),
    [
        ("print_and_sleep", "printing"),
        pytest.param("loop", "computing in Python", marks=slow),
        pytest.param("runaway_regex", "computing", marks=slow),
        pytest.param("read_again_and_again", "computing in Python", marks=slow),
    ],
)
def test_all_ranks_loop_until_busy_timeout_and_the_job_says_so_once(run, loop, sign):
    outcome = run(loop, "0,1", "logger+timer,heartbeat", busy_timeout=5)
    why = assert_ended(outcome, "late", [0, 1])["why"]
    assert "busy_timeout is 5s" in why and f"its training thread is {sign}" in why
    assert outcome.log.count("the job is spared") == 1 and "at the latest" in outcome.log


def test_a_spared_job_shows_why_in_status_and_after_it_is_cancelled(jobs, start):
    def is_on_file():
        return any("in Python" in path.read_text() for path in jobs.reports.glob("*/rank-1.json"))

    evidence = "its training thread is computing in Python"
    with start("loop", "1", ",") as job:
        wait_for_log(job, "the job is spared")
        assert f"rank 1: {evidence}" in job.log
        assert evidence in " ".join(jobs.command("status").stdout.split())
        wait_until(is_on_file, lambda: job.log)
        job.process.terminate()
        assert job.finish(LIMIT, grace=10).reports == []
    report = json.loads(jobs.command("report", "--json").stdout)
    assert (report["cause"], report["culprits"]) == ("late", [1])
    assert evidence in report["why"] and re.match(r"work.py:\d+ in loop", report["where"])
