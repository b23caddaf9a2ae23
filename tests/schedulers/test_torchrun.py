"""An unchanged Trainer job under the recipe for torchrun in docs/slurm.md."""

import json

import pytest

from tests.jobs.harness import ROOT, wait_until
from tests.schedulers.batch_job import BatchJob, recipe
from tests.stacks.versions import version_of

pytestmark = [
    pytest.mark.skipif(not version_of("transformers"), reason="this environment lacks transformers"),
    pytest.mark.parametrize("cluster", ["renamed"], indirect=True),
]


def submit(cluster, jobs, script=None, **options):
    program, options = ROOT / "tests/victims/trainers.py", {"timeout": 8, "notify_command": "cat >> told", **options}
    return BatchJob(cluster, jobs, script or recipe("torchrun"), ["--ntasks=3"], program, **options)


def told(jobs):
    return [json.loads(line) for line in (jobs.folder / "told").read_text().splitlines()]


def test_it_is_restarted_and_after_the_second_hang_moves_to_the_spare_node(cluster, jobs):
    jobs.touch("hang")
    jobs.touch("hang-again")
    with submit(cluster, jobs) as job:
        job.wait_for_log("starting attempt 2")
        job.wait_for_log("starting attempt 3")
        wait_until(lambda: job.log.count("resuming from") == 12, lambda: job.log)
        nodes = cluster.machine.run("squeue", "--steps", "--noheader", "--format=%N").split()
        outcome = job.finish()
    assert (outcome.status, outcome.survivors) == (0, []) and "b,c" in nodes, f"{nodes}\n{outcome.log}"
    assert [event["event"] for event in told(jobs)] == ["abort", "restart", "abort", "restart", "finished"]
    assert [event["left_out"] for event in told(jobs) if "left_out" in event] == [[], ["a"]]
    assert all("rank 1 of 4, host a," in report["who"] for report in outcome.reports), outcome.log
    assert all("global step 25" in report["where"] for report in outcome.reports), outcome.log
    assert outcome.log.count("resuming from out/checkpoint-20") == 8 and "result:" in outcome.log


def test_it_is_requeued_when_retry_gives_up(cluster, jobs):
    jobs.touch("hang")
    with submit(cluster, jobs, script=recipe("torchrun").replace("retry --", "retry -n 1 --")) as job:
        job.wait_for_log("not starting the job again")
        outcome = job.finish()
        assert cluster.show(job.id)["Restarts"] == "1"
    assert (outcome.status, outcome.survivors) == (0, []) and "result:" in outcome.log, outcome.log


def test_it_saves_before_the_time_limit_and_is_requeued(cluster, jobs):
    jobs.touch("linger")
    with submit(cluster, jobs, timeout="5m") as job:
        job.wait_for_log("lingering")
        cluster.announce_end(job.id)
        job.wait_for_log("closing signal SIGUSR1", 4)
        cluster.lift_time_limit(job.id)
        (jobs.folder / "linger").unlink()
        job.wait_for_log("resuming from out/checkpoint-26")
        outcome = job.finish()
    assert (outcome.status, outcome.reports, outcome.survivors) == (0, [], []), outcome.log
    assert outcome.log.count("result:") == 1 and [event["event"] for event in told(jobs)] == ["finished"]
