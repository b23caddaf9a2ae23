"""A slow rank, and the metrics that show it."""

import contextlib
import json
import re
import socket
import subprocess
import urllib.request

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hvdsafe.drill.launch import beside_python
from tests.jobs.harness import LIMIT, ROOT, assert_ended, assert_finished, wait_for_log, wait_until
from tests.jobs.receiver import Receiver


def values(text, name):
    """By rank, or under None for the whole job."""
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return {sample.labels.get("rank"): sample.value for sample in samples if sample.name == f"hvdsafe_{name}"}


def scrape(port):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=10) as answer:
        return answer.read().decode()
    return ""


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def test_a_slow_rank_is_named_in_the_log_an_event_the_status_and_the_metrics(jobs, taken_port):
    port = taken_port.getsockname()[1]
    taken_port.close()
    options = {"warn_after": 2, "timeout": 60, "metrics_port": port, "metrics_file": "metrics/job.prom"}
    with Receiver() as receiver, jobs.start(
        "unattended.is_slow_until", "cured", "stop", ranks=3, notify=receiver.url(), **options
    ) as job:
        wait_for_log(job, "warning: rank 1 is slow")
        assert "1 slow" in jobs.command("status").stdout
        wait_until(lambda: values(scrape(port), "rank_slow") == {"0": 0, "1": 1, "2": 0}, lambda: scrape(port))
        waiting = values(scrape(port), "rank_waiting_ratio")
        assert waiting["1"] < 0.5 < waiting["0"]
        listening = [found.laddr for found in psutil.net_connections() if found.status == psutil.CONN_LISTEN]
        assert [address.ip for address in listening if address.port == port] == ["127.0.0.1"]
        jobs.touch("cured")
        wait_for_log(job, "rank 1 is no longer slow")
        jobs.touch("stop")
        assert_finished(job.finish(LIMIT), jobs, leaves=["events.jsonl"])
    told = [(event["event"], event["ranks"], event.get("reason")) for event in receiver.events]
    assert told[:2] == [("slow", [1], "python"), ("recovered", [1], None)] and receiver.events[0]["cost"] > 0.5
    last = (jobs.folder / "metrics/job.prom").read_text()
    assert values(last, "running") == {None: 0} and values(last, "rank_step")["2"] > 30


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"style": "keras", "place": "input"}, "rank 1 is slow"),
        ({"style": "function", "place": "hidden", "onset": 150}, "the job has slowed"),
    ],
)
def test_a_compiled_step_names_a_rank_only_on_evidence(jobs, settings, warning):
    settings = json.dumps({**settings, "slow_rank": 1, "factor": 4, "step": 0.03})
    with jobs.launch(ROOT / "benchmarks/slow_job.py", settings, warn_after=2, timeout=60) as job:
        wait_for_log(job, f"warning: {warning}")
        jobs.touch("stop")
        outcome = job.finish(LIMIT)
    assert_finished(outcome, jobs)
    assert ("its input is slow" in outcome.log) == ("rank 1 is slow" in outcome.log) == ("keras" in settings)


def test_metrics_that_cannot_be_given_cost_a_warning_and_no_file_of_the_users(jobs, taken_port):
    (jobs.folder / "results.csv").write_text("loss\n0.5\n")
    outcome = jobs.run("unattended.hangs", metrics_file="results.csv", metrics_port=taken_port.getsockname()[1])
    assert_ended(outcome, "stuck", [1])
    assert outcome.log.count("cannot write metrics_file") == outcome.log.count("cannot serve metrics") == 1
    assert (jobs.folder / "results.csv").read_text() == "loss\n0.5\n"


@pytest.mark.skipif(not beside_python("promtool"), reason="needs promtool; see tools/fetch-promtool")
def test_promtool_accepts_the_metrics_and_the_alerts_fire_when_they_should(jobs):
    assert_ended(jobs.run("unattended.hangs", metrics_file="job.prom"), "stuck", [1])
    metrics, promtool = (jobs.folder / "job.prom").read_text(), beside_python("promtool")
    assert 'rank="0",run=' in metrics and 'state="waiting"} 1.0' in metrics
    assert values(metrics, "no_progress_seconds")[None] > 0.5
    subprocess.run([promtool, "check", "metrics"], input=metrics.encode(), check=True, timeout=LIMIT)
    subprocess.run([promtool, "test", "rules", ROOT / "tests/data/alerts-test.yml"], check=True, timeout=LIMIT)
    rules = (ROOT / "examples/alerts.yml").read_text()
    assert all(f"# HELP {name} " in metrics for name in re.findall(r"hvdsafe_\w+", rules))
