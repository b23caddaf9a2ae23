"""What the user is told of a stop_signal that the program does not read."""

import signal

import pytest

from tests.jobs.harness import LIMIT, ROOT, assert_ended, assert_survived, ranks, wait_for_log

UNREAD = "SIGUSR1, the stop_signal, has arrived, but nothing in this program reads it"
NEVER_VOTES, VOTES_LATE = ROOT / "tests/victims/never_votes.py", ROOT / "tests/victims/votes_late.py"


@pytest.mark.slow
@pytest.mark.parametrize(("on", "signalled"), [("mpi", [0, 1, 2]), ("mpi", [2]), ("tensorflow", [0, 1, 2])])
def test_a_program_that_never_votes_is_told_once_while_it_trains(jobs, on, signalled):
    program = ["-m", "hvdsafe", "run", NEVER_VOTES]
    with jobs.launch(*program, ranks=3, on=on, stop_signal="USR1", timeout=20) as job:
        wait_for_log(job, "ready", 3)
        processes = ranks(job)
        for rank in signalled:
            processes[rank].send_signal(signal.SIGUSR1)
        wait_for_log(job, UNREAD)
        jobs.touch("stop")
        outcome = job.finish(LIMIT)
    assert_survived(outcome, jobs)
    assert outcome.log.count("hvdsafe:") == 1 and "hvdsafe.iterate(batches)" in outcome.log, outcome.log


@pytest.mark.parametrize("when", ["while_starting", "in_the_first_epoch"])
def test_a_program_whose_first_vote_comes_after_the_signal_is_not_warned(jobs, when):
    outcome = jobs.run_program(VOTES_LATE, when, stop_signal="USR1", timeout=20)
    assert_survived(outcome, jobs)
    assert outcome.log.count("saving") == 2 and "hvdsafe:" not in outcome.log, outcome.log


def test_a_program_that_never_reaches_its_vote_is_told_once_at_its_end(jobs):
    outcome = jobs.run_program(VOTES_LATE, "never", stop_signal="USR1", timeout=20)
    assert_survived(outcome, jobs)
    assert outcome.log.count(UNREAD) == 1, outcome.log


def test_waiting_for_a_reader_hides_no_hang(jobs):
    outcome = jobs.run_program(VOTES_LATE, "after_a_hang", stop_signal="USR1")
    assert_ended(outcome, "stuck", [1], frame="block_for_ever")
