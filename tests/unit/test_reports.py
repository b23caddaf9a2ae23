"""Stored reports, and how the command line shows them."""

import json
from pathlib import Path

import pytest

from hvdsafe.cli.main import main
from hvdsafe.cli.status import view
from hvdsafe.diagnosis.roles import Job
from hvdsafe.jobdir import requests, snapshots
from hvdsafe.jobdir.store import JobFolder
from hvdsafe.model.evidence import Evidence, PythonFrame, PythonThread
from hvdsafe.report import build, render
from tests.unit.states import LIMITS, job, verdict_on

DATA = Path(__file__).parents[1] / "data"
SAMPLE = DATA / "report-1.json"


def test_a_report_of_format_1_opens_whole(capsys):
    stored = json.loads(SAMPLE.read_text())
    assert main(["report", str(SAMPLE), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == stored
    for words in ([], ["--full"], ["--rank", "1"]):
        assert main(["report", str(SAMPLE), *words]) == 0
        assert "never_return" in capsys.readouterr().out


def test_a_report_says_first_which_job_it_is_from(capsys):
    stored = json.loads(SAMPLE.read_text())
    assert main(["report", str(SAMPLE)]) == 0
    first_line = capsys.readouterr().out.splitlines()[0]
    assert stored["job"] in first_line and stored["time"] in first_line


@pytest.mark.parametrize(("words", "hint"), [("--timeout 10s a.py", "HVDSAFE_TIMEOUT"), ("python a.py", "Leave out")])
def test_run_explains_what_is_no_script(capsys, words, hint):
    assert main(["run", *words.split()]) == 2
    assert hint in capsys.readouterr().err


def test_the_timeline_lines_ranks_up_at_the_report(tmp_path):
    assert main(["report", str(SAMPLE), "--trace", str(tmp_path / "trace.json")]) == 0
    spans = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    ends = {rank: max(span["ts"] + span["dur"] for span in spans if span["pid"] == rank) for rank in range(3)}
    assert min(span["ts"] for span in spans) == 0 and ends[0] == pytest.approx(ends[1]) == ends[2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 1, "cause": "st', "cut short"),
        ('{"name": "package"}', "not the file"),
        ('{"format": 2}', "Upgrade hvdsafe"),
        ('{"format": 1, "cause": "", "culprits": [], "summary": "", "ranks": [3], "stacks": []}', "damaged"),
    ],
)
def test_other_files_get_a_clear_message(tmp_path, capsys, content, message):
    (tmp_path / "report.json").write_text(content)
    assert main(["report", str(tmp_path)]) == 1
    assert message in capsys.readouterr().err


def test_a_number_of_400_digits_gets_a_clear_message(tmp_path, capsys):
    report = json.loads(SAMPLE.read_text())
    report["ranks"][0]["in_seconds"] = 10**400
    (tmp_path / "report.json").write_text(json.dumps(report))
    assert main(["report", str(tmp_path), "--full"]) == 1
    assert "damaged" in capsys.readouterr().err


def test_the_ranks_files_of_format_1_give_their_report(capsys):
    assert main(["report", str(DATA / "killed-job-1")]) == 0
    shown = capsys.readouterr().out
    assert "Rank 1 is stuck" in shown and "block_for_ever" in shown


@pytest.mark.parametrize("damage", [{"evidence": {"python": [7]}}, {"evidence": {"python": "x"}}, {"size": 10**400}])
def test_a_damaged_file_of_one_rank_is_passed_over(tmp_path, capsys, damage):
    for rank in (0, 1):
        content = json.loads((DATA / f"killed-job-1/rank-{rank}.json").read_text())
        (tmp_path / f"rank-{rank}.json").write_text(json.dumps(content if rank else {**content, **damage}))
    assert main(["report", str(tmp_path)]) == 0
    assert "block_for_ever" in capsys.readouterr().out


@pytest.mark.parametrize(("stacks", "summary"), [(None, "The job left no report"), (Evidence(), "Rank 1 is stuck")])
def test_a_job_is_called_hung_only_if_its_monitors_saw_a_stall(tmp_path, capsys, stacks, summary):
    for state in job(20, "allreduce", "python"):
        snapshots.write(snapshots.path_of(tmp_path, state.rank), state, [], stacks, {"size": 2})
    assert main(["report", str(tmp_path)]) == 0
    assert summary in capsys.readouterr().out


def large_job(size):
    return Job(600, job(600, *["python" if rank % 500 == 7 else "allreduce" for rank in range(size)]), LIMITS)


def test_the_log_s_part_stays_short_whatever_the_stacks():
    large = large_job(2000)
    frames = [tuple(PythonFrame(f"/home/u/{rank}.py", line, "f") for line in range(60)) for rank in range(2000)]
    evidence = {rank: Evidence(python=(PythonThread("", True, 1, frames[rank]),)) for rank in range(2000)}
    report = build.build(verdict_on(600, large.states), large, evidence, {})
    assert len(render.for_log(report, "report.txt").splitlines()) < 100


def test_status_fits_a_terminal_at_1000_ranks():
    large = large_job(1000)
    lines = view({"ranks": [build.rank_entry(large, state) for state in large.states], "awaited": [7, 507]}, 80)
    assert max(map(len, lines)) <= 80
    assert len(lines) < 10 and lines[2].startswith("7 *") and "waiting for ranks 7,507" in lines[-1]


def test_earlier_reports_are_kept_and_a_folder_of_the_user_s_too(tmp_path):
    folder = JobFolder(tmp_path, "job")
    folder.create()
    folder.remove_if_empty()
    assert tmp_path.exists() and not folder.path.exists()
    for _ in range(3):
        folder.save(json.loads(SAMPLE.read_text()), "text")
    assert sorted(path.name for path in folder.path.glob("*.json")) == ["report-1.json", "report-2.json", "report.json"]


def test_a_request_that_outlasts_its_job_leaves_no_folder(tmp_path):
    folder = JobFolder(tmp_path / "reports", "job")
    folder.create()
    assert requests.ask(folder.path, requests.Kind.STATUS, 30) is None
    assert list(tmp_path.iterdir()) == []
