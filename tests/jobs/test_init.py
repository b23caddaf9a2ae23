"""init in its forms, and that it leaves the program as it was."""

import re
import subprocess
import sys

import pytest

from tests.jobs.harness import assert_ended, assert_survived, victim, with_horovod
from tests.standins import build

portable, slow = pytest.mark.portable, pytest.mark.slow


def test_import_loads_no_framework_and_no_mpi():
    program = "import sys; from hvdsafe import *; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "hvdsafe.rank.lifecycle" in loaded
    assert not {"tensorflow", "torch", "horovod", "mpi4py", "numpy", "zmq"} & set(loaded)


@portable
@with_horovod
@pytest.mark.parametrize("when", ["before init", "after init"])
def test_mpi4py_before_or_after_and_init_again(jobs, when, on):
    assert_survived(jobs.run("healthy.imports_mpi4py", when, on=on), jobs)


@pytest.mark.parametrize("when", ["before init", "after init"])
def test_the_ptrace_permission_that_mpi_needs_is_never_replaced(jobs, when):
    env = {"LD_PRELOAD": str(build.preloaded("log_ptracer", jobs.folder))}
    outcome = jobs.run("healthy.imports_mpi4py", when, ranks=1, env=env)
    assert_survived(outcome, jobs)
    tracers = re.findall(r"allows tracer (\S+)", outcome.log)
    assert len(tracers) == 3 and set(tracers[tracers.index("-1") :]) == {"-1"}


@portable
def test_the_mpi_backend_on_a_sub_communicator_that_the_program_finalizes(jobs):
    assert_survived(jobs.run("healthy.uses_half_of_the_ranks_and_finalizes", ranks=3), jobs)


def test_debug_logs_to_stderr_what_was_seen_decided_and_ignored(jobs):
    outcome = jobs.run("hangs.fails", "block_for_ever", debug="true")
    assert_ended(outcome, "stuck", [1])
    for line in ("monitor 1: saw {", "monitor 0: judged 2 live", "the leader is reporting", ": ignored "):
        assert line in outcome.log


@portable
def test_graphs_numerics_and_tracebacks_stay_as_they_were(jobs):
    name = "tensorflow_2.shows_graphs_numerics_and_tracebacks"
    plain, protected = (jobs.run(name, mode, launcher=[], timeout=30) for mode in ("plain", "protected"))
    assert_survived(protected, jobs)
    facts = [[line for line in outcome.log.splitlines() if line.startswith("same")] for outcome in (plain, protected)]
    assert facts[0] == facts[1] and len(facts[0]) == 7


@slow
def test_a_sub_communicator_and_process_sets(jobs):
    outcome = jobs.run("tensorflow_2.uses_a_sub_communicator_and_process_sets", ranks=3)
    assert_survived(outcome, jobs)
    assert "Rank 0 is not in" in outcome.log


@slow
def test_a_process_set_blames_only_its_members(jobs):
    outcome = jobs.run("tensorflow_2.hangs_in_a_process_set", ranks=3, timeout="1h")
    assert_ended(outcome, "stuck", [2], frame="block_for_ever")


def test_mistakes_are_refused_before_anything_starts(jobs):
    outcome = jobs.run("tensorflow_2.makes_mistakes", launcher=[], timeout=30)
    assert_survived(outcome, jobs)
    for text in ("works between hvdsafe.init()", "mean 'timeout'?", "mean 'mpi'?", "elastic", "0.19 or later"):
        assert text in outcome.log
    assert outcome.log.count("being traced") == 4


@slow
def test_run_leaves_an_elastic_job_unprotected(jobs):
    program = ("-m", "hvdsafe", "run", *victim("tensorflow_2.trains_after_a_pause_without_hvdsafe"))
    outcome = jobs.run_program(*program, env={"HOROVOD_ELASTIC": "1"}, startup_timeout=1)
    assert (outcome.status, outcome.log.count("trained"), outcome.log.count("runs unprotected")) == (0, 2, 1)
