"""The launcher ends with its ranks, and with their status, even if some of them wait in MPI_Finalize."""

import psutil
import pytest

from hvdsafe.drill.launch import local_launcher
from tests.jobs.harness import LIMIT, assert_ended, assert_survived, ranks, wait_for_log, wait_until

SIZE = 4


def wait_until_in_mpi_finalize(rank):
    """Nothing else in its exit naps thousands of times a second."""
    before = rank.num_ctx_switches().voluntary
    wait_until(lambda: rank.num_ctx_switches().voluntary > before + 1000, lambda: f"{rank} to reach MPI_Finalize")


@pytest.mark.parametrize(
    ("how", "finishes", "cause", "status"),
    [
        ("aborts", "at exit", "requested", 75),
        ("aborts", "by itself", "requested", 75),
        ("raises", "at exit", "exception", 1),
    ],
)
def test_mpirun_finds_all_ranks_gone_at_once(jobs, how, finishes, cause, status):
    """That is what a busy host does to it now and then."""
    with jobs.start("hangs.fails_after_the_others_have_finished", how, finishes, ranks=SIZE, timeout="1h") as job:
        wait_for_log(job, "finalizing", SIZE - 1)
        everyone, mpirun = ranks(job), psutil.Process(job.process.pid)
        for rank in everyone[:1] + everyone[2:]:
            wait_until_in_mpi_finalize(rank)
        mpirun.suspend()
        jobs.touch("fail")
        wait_until(lambda: all(rank.status() == psutil.STATUS_ZOMBIE for rank in everyone), lambda: "the ranks' end")
        mpirun.resume()
        outcome = job.finish(LIMIT)
    assert_ended(outcome, cause, [1], status=status)


def test_a_script_that_reads_its_rank_s_log_to_the_end_is_not_kept_waiting(jobs):
    launcher = [*local_launcher(2), "bash", "-c", 'set -o pipefail; "$@" 2>&1 | cat', "script"]
    outcome = jobs.run("hangs.aborts_with_callbacks", launcher=launcher, timeout="1h", callback_timeout=0.1)
    assert_ended(outcome, "requested", [1])
    seen = jobs.debug_log.read_text()
    assert "the launcher has closed the rank's connection" in seen and "has kept the rank's connection" not in seen


@pytest.mark.parametrize("program", ["one_rank_skips_mpi_finalize", "only_one_rank_calls_mpi_finalize"])
def test_a_rank_that_may_exit_without_mpi_finalize_keeps_nobody_there(jobs, program):
    may_skip = {"PRTE_MCA_prte_allowed_exit_without_sync": "1"}
    assert_survived(jobs.run(f"healthy.{program}", env=may_skip, timeout="1h"), jobs)
