import json
import sys

import psutil
import pytest

from hvdsafe.drill.launch import local_launcher
from tests.jobs import surroundings
from tests.jobs.harness import LIMIT, assert_ended, assert_finished, killed_by, victim, wait_until
from tests.jobs.receiver import SECRET, Receiver

FIELDS = {"event", "name", "job", "attempt", "time", "ranks", "hosts", "text"}


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.slow
def test_a_stall_and_its_end_reach_the_url_the_command_and_the_folder_in_order(jobs, receiver):
    # The job finishes right after it has recovered, and the command is slower with the earlier of these events.
    command = """read -r event; case $event in *recovered*) sleep 0.5; esac; printf '%s\\n' "$event" >> told.jsonl"""
    options = {"notify": receiver.url(), "notify_command": command, "warn_after": 3, "timeout": 100}
    with jobs.start("unattended.stalls_until", "go", ranks=3, **options) as job:
        wait_until(lambda: receiver.events, lambda: job.log)
        jobs.touch("go")
        assert_finished(job.finish(LIMIT), jobs, leaves=["events.jsonl"])
    assert receiver.kinds() == ["stall", "recovered", "finished"]
    assert all(event.keys() >= FIELDS and event["name"] == "unattended.py" for event in receiver.events)
    assert [(event["ranks"], event["attempt"]) for event in receiver.events] == [([1], 1), ([1], 1), ([], 1)]
    assert "touch injected" in receiver.events[0]["text"] and not (jobs.folder / "injected").exists()
    assert read_lines(jobs.folder / "told.jsonl") == receiver.events
    assert read_lines(jobs.reports / receiver.events[0]["job"] / "events.jsonl") == receiver.events


def test_a_caught_exit_silences_no_event(jobs, receiver):
    options = {"notify": receiver.url(), "warn_after": 2, "timeout": 100}
    with jobs.start("unattended.catches_an_exit_and_stalls_until", "go", **options) as job:
        for kind, path in (("stall", "go"), ("recovered", "done")):
            wait_until(lambda kind=kind: kind in receiver.kinds(), lambda: job.log)
            jobs.touch(path)
        assert_finished(job.finish(LIMIT), jobs, leaves=["events.jsonl"])


def test_bad_receivers_cost_one_warning_each_and_no_url_shows_anywhere(jobs, receiver):
    urls = ",".join(receiver.url(behaviour) for behaviour in ("hang", "500", "302", "ok"))
    options = {"notify": urls, "notify_command": "sleep 100", "notify_timeout": 3, "warn_after": 3, "timeout": 7}
    with jobs.start("unattended.hangs", **options) as job:
        assert receiver.is_holding.wait(LIMIT)
        assert SECRET not in str([process.info for process in psutil.process_iter(["cmdline"])])
        outcome = job.finish(LIMIT)
    report = assert_ended(outcome, "stuck", [1])
    assert receiver.kinds() == ["stall", "abort"]
    assert receiver.events[1]["text"].startswith(report["summary"]) and receiver.events[1]["cause"] == "stuck"
    for failure in ("URL 1 did not take", "HTTP status 500", "HTTP status 302", "notify_command did not take"):
        assert outcome.log.count(failure) == 1, outcome.log
    written = [path.read_text() for path in jobs.folder.rglob("*") if path.is_file()]
    assert len(written) >= 4 and SECRET not in "".join([outcome.log, *written])


@pytest.mark.parametrize("rank", [0, 2])
def test_a_killed_rank_gives_one_abort(jobs, receiver, rank):
    outcome = jobs.run("unattended.is_killed", rank, ranks=3, notify=receiver.url())
    assert_ended(outcome, "crash", [rank], status=(75, *killed_by(9)))
    assert [(event["event"], event["ranks"]) for event in receiver.events] == [("abort", [rank])]


def test_doctor_sends_a_test_event_directly_and_through_apprise(jobs, receiver, monkeypatch):
    assert "nobody to notify" in jobs.command("doctor", "--notify").stderr
    monkeypatch.setenv("HVDSAFE_NOTIFY", f"{receiver.url()} {receiver.url(scheme='json')} {receiver.url('404')}")
    done = jobs.command("doctor", "--notify")
    assert [line.split()[0] for line in done.stdout.splitlines()[:3]] == ["ok", "ok", "problem"], done.stdout
    assert done.returncode == 1 and "404" in done.stdout and SECRET not in done.stdout + done.stderr
    texts = [event.get("text") or event["message"] for event in receiver.events]
    assert len(texts) == 2 and all(text.startswith("This is a test.") for text in texts)


@pytest.mark.parametrize("command", [(), ("-m", "hvdsafe", "run")])
def test_a_healthy_job_says_that_it_has_finished_and_leaves_no_folder(jobs, receiver, command):
    scheduled = {"JOB_ID": "7", "JOB_NAME": "asr-large"}
    outcome = jobs.run_program(*command, *victim("healthy.trains"), ranks=3, notify=receiver.url(), env=scheduled)
    assert_finished(outcome, jobs)
    assert [(event["event"], event["name"]) for event in receiver.events] == [("finished", "asr-large")]
    assert receiver.events[0]["text"].startswith("The job has finished after")


def test_a_job_whose_monitors_end_with_their_ranks_still_says_so(jobs, receiver):
    if not surroundings.can_make_containers():
        pytest.skip("needs the right to make PID namespaces")
    launcher = [*local_launcher(2), *surroundings.AS_PROCESS_1]
    assert_finished(jobs.run("healthy.trains", launcher=launcher, notify=receiver.url()), jobs)
    assert receiver.kinds() == ["finished"]


def test_retry_uses_the_name_and_the_receivers_of_the_config_and_keeps_no_copy(jobs, receiver):
    retry = [sys.executable, "-m", "hvdsafe", "retry", "--pause", "0", "--", *local_launcher(2)]
    outcome = jobs.run("unattended.hangs_with_a_config", receiver.url(), launcher=retry)
    assert outcome.status == 0 and receiver.kinds() == ["abort", "restart", "finished"], outcome.log
    assert all(event["name"] == "@channel <run 7>" and "@channel" not in event["text"] for event in receiver.events)
    written = [path.read_text() for path in jobs.folder.rglob("*") if path.is_file()]
    assert SECRET not in "".join([outcome.log, *written])
