"""Healthy jobs. Each pause lasts several times the timeout and is not declared."""

import contextlib
import os
import random
import signal
import socket
import time

import psutil
import pytest
import zmq

from hvdsafe.link import wire
from tests.jobs.harness import (
    LIMIT,
    LONG,
    assert_ended,
    assert_finished,
    assert_survived,
    in_own_mounts,
    monitors,
    ranks,
    victim,
    wait_for_log,
    wait_until,
    with_horovod,
    without_ptrace,
)
from tests.standins import build

portable, slow = pytest.mark.portable, pytest.mark.slow


@pytest.mark.parametrize(
    ("work", "sign", "on"),
    [
        pytest.param("compute", "computing in Python", "tensorflow", marks=portable),
        ("write_slowly", "writing", "mpi"),
        ("read_slowly", "reading", "mpi"),
        ("run_a_child", "running", "mpi"),
        pytest.param("hash", "computing in Python", "mpi", marks=portable),
    ],
)
def test_rank_0_works_while_the_others_wait(jobs, work, sign, on):
    assert_survived(jobs.run("healthy.rank_0_works", work, on=on), jobs, spared_by=sign)


@slow
def test_rank_0_validates_and_saves_inside_ops(jobs):
    outcome = jobs.run("tensorflow_2.rank_0_validates_then_saves_in_an_op", on="tensorflow")
    assert_survived(outcome, jobs, spared_by="writing")


@slow
def test_the_first_step_compiles_and_storage_is_slow_inside_a_step(jobs):
    assert_survived(jobs.run("tensorflow_2.compiles_then_reads_slowly_in_a_step"), jobs, spared_by="reading")


@slow
@pytest.mark.parametrize("has_ptrace", [True, False])
def test_xla_compiles_the_first_step_after_eager_collectives(jobs, no_ptrace, has_ptrace):
    launcher = None if has_ptrace else without_ptrace(no_ptrace, ranks=2)
    outcome = jobs.run("tensorflow_2.compiles_after_eager_collectives", on="tensorflow", launcher=launcher)
    assert_survived(outcome, jobs)


@slow
def test_a_shuffle_buffer_is_refilled(jobs):
    assert_survived(jobs.run("tensorflow_2.refills_a_shuffle_buffer", on="tensorflow"), jobs, "filling memory")


@slow
def test_a_timed_section_counts_on_a_thread_that_training_waits_for(jobs):
    outcome = jobs.run("healthy.waits_for_a_thread_in_a_timed_section", launcher=[])
    assert_survived(outcome, jobs)
    assert "hvdsafe:" not in outcome.log


@pytest.mark.parametrize("sensor", [pytest.param("io", marks=slow), "responder"])
def test_a_failing_sensor_is_said_once_and_spares_the_job_until_busy_timeout(jobs, sensor):
    launcher = in_own_mounts() if sensor == "io" else []
    outcome = jobs.run("healthy.sleeps_with_a_failing_sensor", sensor, launcher=launcher, busy_timeout=LONG + 1.5)
    assert "failed sensor" in assert_ended(outcome, "late", [0])["why"]
    assert "survived" in outcome.log and outcome.log.count("cannot see all that rank 0 does") == 1


@slow
def test_waits_that_hvdsafe_cannot_see_and_a_declared_silence(jobs):
    assert_survived(jobs.run("healthy.polls_for_a_file_then_declares_a_silence", busy_timeout=LONG + 1.5), jobs)


@portable
@with_horovod
def test_rank_0_exports_after_the_others_have_finished(jobs, on):
    outcome = jobs.run("healthy.exports_after_the_others_have_finished", on=on, exit_timeout=2)
    assert_survived(outcome, jobs, spared_by="writing")


@with_horovod
def test_a_hard_exit_after_shutdown_is_a_clean_end(jobs, on):
    assert_survived(jobs.run("healthy.exits_hard_after_shutdown", on=on), jobs)


@pytest.mark.parametrize("with_monitors", [True, pytest.param(False, marks=slow)])
def test_the_whole_job_is_suspended(jobs, with_monitors):
    with jobs.start("healthy.votes_with_a_deadline_until_told") as job:
        wait_for_log(job, "ready", 2)
        processes = job.processes() if with_monitors else ranks(job)
        for process in processes:
            process.suspend()
        time.sleep(LONG)  # the suspension itself
        jobs.touch("stop")
        for process in processes:
            process.resume()
        assert_survived(job.finish(LIMIT), jobs)


def send_junk(port):
    randomness = random.Random(0)
    for size in (1, 64, 5_000_000):
        with socket.create_connection(("127.0.0.1", port), timeout=5) as connection:
            try:
                connection.sendall(randomness.randbytes(size))
            except OSError:
                continue  # the monitor has hung up
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.linger = 0
        stranger.connect(f"tcp://127.0.0.1:{port}")
        forged = wire.News(({"rank": 1, "seen_at": 0, "failure": "requested", "failed_at": 0},))
        with contextlib.suppress(zmq.Again):  # once the monitor has refused the handshake, a send would wait for ever
            stranger.send(wire.encode(forged), zmq.NOBLOCK)
        assert not stranger.poll(500)


def test_forks_user_signals_junk_and_a_second_job_change_nothing(jobs):
    with jobs.start("healthy.forks_and_takes_signals") as job:
        wait_for_log(job, "ready", 2)
        for count, number in enumerate((signal.SIGUSR1, signal.SIGUSR2), 1):
            for process in ranks(job) + monitors(job):
                process.send_signal(number)
            wait_for_log(job, "signalled", 2 * count)
        listening = [c.laddr for m in monitors(job) for c in m.net_connections() if c.status == psutil.CONN_LISTEN]
        assert {address.ip for address in listening} == {"127.0.0.1"}
        for address in listening:
            send_junk(address.port)
        second = jobs.run("hangs.fails", "block_for_ever", 0, launcher=[], dir="second", debug=None)
        jobs.touch("stop")
        outcome = job.finish(LIMIT)
    assert_survived(outcome, jobs)
    assert second.status == 75 and "hvdsafe:" not in outcome.log


def test_killed_monitors_lose_no_line_and_protection_returns(jobs):
    with jobs.start("healthy.logs_then_works_then_hangs") as job:
        wait_for_log(job, "ready", 2)
        for monitor in monitors(job):
            monitor.kill()
        wait_for_log(job, "has gone; starting another", 2)
        jobs.touch("stop")
        outcome = job.finish(LIMIT)
    assert_ended(outcome, "stuck", [1], frame="block_for_ever")
    lines = int(outcome.log.split("wrote ")[1].split()[0])
    assert all(f"line {rank} {line}." in outcome.log for rank in (0, 1) for line in range(lines))


@pytest.mark.parametrize("rank", [0, 1])
@slow
def test_a_rank_whose_monitor_is_lost_for_good_is_not_taken_for_a_lost_host(jobs, rank):
    def kill_its_monitor():
        for monitor in monitors(job):
            if str(pid) in monitor.cmdline():
                monitor.kill()
        return "goes on unprotected" in job.log

    with jobs.start("healthy.pauses_once_unwatched", rank) as job:
        wait_for_log(job, "ready", 2)
        pid = ranks(job)[rank].pid
        wait_until(kill_its_monitor, lambda: job.log)
        jobs.touch("unwatched")
        outcome = job.finish(LIMIT)
    assert (outcome.status, outcome.reports, outcome.survivors) == (0, [], []), outcome.log
    assert f"monitor {1 - rank}: judged 1 live ranks" in jobs.debug_log.read_text()


def test_a_step_of_the_wall_clock_and_a_folder_that_cannot_be_written(jobs):
    env = {"LD_PRELOAD": str(build.preloaded("step_clock", jobs.folder)), "STEPPED": str(jobs.folder / "stepped")}
    outcome = jobs.run("healthy.sees_the_wall_clock_step", launcher=[], dir="/proc/no-such-folder", env=env)
    assert_survived(outcome, jobs)
    assert "hvdsafe:" not in outcome.log


@slow
def test_a_full_folder_changes_nothing_and_a_report_finds_another(jobs):
    (jobs.folder / "full").mkdir()
    fill = 'mount -t tmpfs -o size=4k none full && head -c 4096 /dev/zero >full/ballast && exec "$@"'
    launcher = [*in_own_mounts(), "sh", "-c", fill, "sh"]
    outcome = jobs.run("healthy.works_then_hangs", launcher=launcher, dir="full", env={"TMPDIR": str(jobs.folder)})
    assert (outcome.status, outcome.survivors) == (75, []) and "survived" in outcome.log
    assert len(list(jobs.folder.glob("hvdsafe-*/report.json"))) == 1


def test_action_warn_reports_and_ends_nothing(jobs):
    with jobs.start("healthy.waits_for_a_file", action="warn") as job:
        wait_for_log(job, "Full report")
        jobs.touch("go")
        outcome = job.finish(LIMIT)
    assert (outcome.status, outcome.survivors) == (0, [])
    assert [(report["cause"], report["culprits"]) for report in outcome.reports] == [("stuck", [1])]


def test_a_loader_process_that_reads_the_config_is_no_rank(jobs):
    assert_survived(jobs.run("healthy.starts_a_loader_that_reads_the_config"), jobs)


@pytest.mark.parametrize("kind", ["csv", "device", "off", "missing"])
def test_timings_go_only_into_a_file_that_is_missing_or_ours(jobs, kind):
    path = jobs.folder / kind
    if kind == "csv":
        path.write_text("epoch,loss\n1,0.5\n")
    elif kind == "device":
        os.mkfifo(path)
    before = path.exists() and path.stat()
    with jobs.start("healthy.trains_until_told", launcher=[], timeout="auto", timings=kind, warn_after=1) as job:
        wait_until(lambda: jobs.debug_log.exists() and ": judged " in jobs.debug_log.read_text(), lambda: job.log)
        wait_until(lambda: list(jobs.reports.glob("*/rank-0.json")), lambda: job.log)
        jobs.touch("stop")
        outcome = job.finish(LIMIT)
    assert_survived(outcome, jobs)
    assert outcome.log.count("leaving it alone") == (kind in ("csv", "device"))
    if kind == "missing":
        assert '"timings"' in path.read_text()
    else:
        assert (path.exists() and path.stat()[:2]) == (before and before[:2])
        assert not list(jobs.folder.glob("state/hvdsafe/timings/*"))


@pytest.mark.parametrize("launcher", [[], None], ids=["alone", "mpirun"])
def test_an_upload_that_is_started_on_sigterm_lives_on(jobs, launcher):
    with jobs.start("healthy.uploads_on_sigterm", launcher=launcher, timeout="1h") as job:
        wait_for_log(job, "ready", 2 if launcher is None else 1)
        for process in ranks(job) or [job.process]:
            process.terminate()
        wait_until(lambda: not monitors(job), lambda: job.log)
        jobs.touch("go")
        jobs.wait_for_file("uploaded")
        assert job.finish(LIMIT).reports == []


def test_a_forked_daemon_does_not_keep_mpirun_waiting(jobs):
    with jobs.start("healthy.forks_a_daemon", ranks=1) as job:
        assert job.process.wait(LIMIT) == 0
        jobs.touch("go")
        jobs.wait_for_file("daemon lived")
        assert_survived(job.finish(LIMIT), jobs)


def test_the_collector_may_close_a_section_at_any_moment(jobs):
    outcome = jobs.run("healthy.abandons_generators_in_sections", launcher=[])
    assert_survived(outcome, jobs)
    assert "Error" not in outcome.log


def test_of_two_timeouts_the_longer_holds(jobs):
    outcome = jobs.run("healthy.pauses_with_other_options", "1", "1m", timeout=None)
    assert_survived(outcome, jobs)
    assert outcome.log.count("not given the same timeout") == 1


def test_a_timeout_that_one_rank_was_given_holds_for_all(jobs):
    outcome = jobs.run("healthy.hangs_with_a_timeout_on_rank_0_only", timeout=None)
    assert "timeout is 1s" in assert_ended(outcome, "stuck", [1])["why"]


def test_one_rank_that_is_disabled_disables_all(jobs):
    outcome = jobs.run("healthy.is_disabled_on_rank_0_only")
    assert_finished(outcome, jobs)
    assert outcome.log.count("not given the same enabled") == 1


def test_disabled_it_leaves_the_process_alone(jobs):
    outcome = jobs.run("healthy.is_disabled", enabled="false", sync_steps="true")
    assert_finished(outcome, jobs)
    assert "monitor" not in (jobs.debug_log.read_text() if jobs.debug_log.exists() else "")


def test_closing_our_descriptors_does_not_end_the_rank(jobs):
    outcome = jobs.run("healthy.closes_all_descriptors")
    assert (outcome.status, outcome.log.count("trained to the end"), outcome.survivors) == (0, 2, []), outcome.log
    assert "unprotected" in outcome.log


def test_a_monitor_that_cannot_start_costs_one_warning_and_no_descriptor(jobs):
    outcome = jobs.run("healthy.fails_to_start_a_monitor", ranks=1)
    assert_finished(outcome, jobs)
    assert outcome.log.count("cannot start the monitor") == 1 and "leaked 0" in outcome.log


def test_a_note_never_waits_for_the_gpu(jobs):
    outcome = jobs.run("healthy.notes_what_is_on_a_gpu", launcher=[])
    assert "loss=<Tensor on cuda:0>" in assert_ended(outcome, "stuck", [0])["where"]
    assert "waited for the GPU" not in outcome.log


def test_a_job_without_a_monitor_does_not_pass_for_one_that_survived(jobs):
    outcome = jobs.run("healthy.trains", launcher=[], enabled="false")
    with pytest.raises(AssertionError, match="no monitor ran"):
        assert_survived(outcome, jobs)


def test_ranks_that_block_on_their_output_while_mpirun_is_stopped(jobs):
    with jobs.start("unattended.prints_until", "stop") as job:
        wait_for_log(job, "ready", 2)
        job.process.send_signal(signal.SIGSTOP)
        jobs.touch("print")
        time.sleep(LONG)
        assert not (jobs.folder / "printed").exists()
        job.process.send_signal(signal.SIGCONT)
        jobs.touch("stop")
        assert_survived(job.finish(LIMIT), jobs)


def test_waits_are_followed_under_hvdsafe_run_too(jobs):
    outcome = jobs.run_program("-m", "hvdsafe", "run", *victim("healthy.rank_0_works", "compute"))
    assert_survived(outcome, jobs, spared_by="computing in Python")
