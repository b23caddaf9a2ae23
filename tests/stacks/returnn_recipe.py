"""Runs the config entries and the commands of docs/returnn.md as they stand there, on either back end."""

import re
import shlex

from hvdsafe.drill.launch import local_launcher
from tests.jobs.harness import LIMIT, ROOT
from tests.jobs.receiver import Receiver

PAGE = (ROOT / "docs/returnn.md").read_text()
ENTRIES = re.search(r"(?ms)^```python\n(.*?)^```", PAGE)[1]
PLACEHOLDER = "https://chat.example/hooks/YOUR-TOKEN"
SPARED = "is spared for"  # on a busy host, RETURNN's data workers take longer than the timeout to start


def run_recipe(jobs, config, launcher):
    """Returns the outcome, and the events that the receiver has got, except those of a stall that was spared."""
    command = re.search(rf"(?m)^hvdsafe (retry -- {launcher} .*)", PAGE)[1].replace(" 4 ", " 2 ").replace("=4", "=2")
    if launcher == "mpirun":  # an old one needs more to run as root
        command = command.replace("mpirun -np 2", " ".join(local_launcher(2)))
    with Receiver() as receiver:
        entries = ENTRIES.replace(PLACEHOLDER, receiver.url()).replace('"10m"', '"5s"')
        (jobs.folder / "my.config").write_text(f'{config}\nlog = ["./returnn.log"]\n{entries}')
        with jobs.launch("-m", "hvdsafe", *shlex.split(command), launcher=[], timeout=None) as job:
            outcome = job.finish(2 * LIMIT)
    assert outcome.survivors == [], outcome.log
    told = [event for event in receiver.events if SPARED not in event["text"]]
    return outcome, [event["event"] for event in told if event["event"] != "recovered"]


def assert_gets_through_a_hang(jobs, config, launcher):
    outcome, events = run_recipe(jobs, config, launcher)
    assert (outcome.status, events) == (0, ["abort", "restart", "finished"]), outcome.log
    assert [report["culprits"] for report in outcome.reports] == [[1]], outcome.log
    assert re.search(r"(?i)start(ing)? training at epoch 2", outcome.log), outcome.log
    logs = [path.read_text() for path in jobs.folder.glob("returnn.*log")]
    assert len(logs) == 2 and all(log.count("hvdsafe: ending the job. Rank 1") == 1 for log in logs), logs


def assert_stops_and_resumes(jobs, config, launcher):
    """Rank 1 gets the signal in the first epoch, which the config would not save."""
    outcome, events = run_recipe(jobs, f"{config}\nsave_interval = 5\n", launcher)
    assert (outcome.status, outcome.reports, events) == (138, [], []), outcome.log
    messages = [message for message in re.findall("hvdsafe:.*", outcome.log) if SPARED not in message]
    assert len(messages) == 1 and "stopping for the stop_signal" in messages[0], outcome.log
    # As it exits, RETURNN interrupts its data workers, and one that is still starting logs that as an exception.
    assert "EXCEPTION" not in outcome.log.partition("stopping for the stop_signal")[0], outcome.log
    assert int(re.search(r"(?:Trained|train epoch 1, finished after) (\d+) steps", outcome.log)[1]) < 8, outcome.log
    outcome, events = run_recipe(jobs, config, launcher)
    assert (outcome.status, events) == (0, ["finished"]), outcome.log
    assert re.search(r"(?i)start(ing)? training at epoch 2", outcome.log), outcome.log
