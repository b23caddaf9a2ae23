"""`hvdsafe history` on stored reports."""

import json
import os
import shutil
from pathlib import Path

import pytest

from hvdsafe.cli.main import main

DATA = Path(__file__).parents[1] / "data"


def store(folder, report, name="report.json"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(json.dumps(report))


def summed(capsys, *folders):
    assert main(["history", "--json", *map(str, folders)]) == 0
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err.splitlines()


@pytest.fixture
def first():
    return json.loads((DATA / "report-1.json").read_text())


def test_the_reports_of_both_earlier_releases_are_summed_up(tmp_path, capsys, first):
    second = json.loads((DATA / "report-1-with-stalled-seconds.json").read_text())
    store(tmp_path / "a/hvdsafe-reports/job", first)
    store(tmp_path / "b/job", second)
    store(tmp_path / "b/job", first, "report-1.json")
    found, skipped = summed(capsys, tmp_path / "a", tmp_path / "b", tmp_path / "b/job")
    waits = [entry["quiet_seconds"] for entry in first["ranks"]] * 2 + [e["stalled_seconds"] for e in second["ranks"]]
    assert (found["reports"], skipped) == (3, []) and found["rank_hours"] == pytest.approx(sum(waits) / 3600, abs=1e-5)
    assert [(row["cause"], row["reports"]) for row in found["by_cause"]] == [("stuck", 2), ("input_stall", 1)]
    assert [(row["host"], row["with"]) for row in found["by_host"]] == [
        ("n1", {"stuck": 2}),
        ("n2", {"input_stall": 1}),
    ]
    assert main(["history", str(tmp_path / "b")]) == 0 and "2 reports from" in capsys.readouterr().out


@pytest.mark.parametrize(
    "spoil",
    [
        os.mkfifo,
        Path.mkdir,
        lambda path: path.symlink_to("/dev/zero"),
        lambda path: path.symlink_to(path),
        lambda path: path.write_bytes((DATA / "report-1.json").read_bytes()[:500]),
        lambda path: path.write_text('{"coverage": 1}'),
        lambda path: path.write_text((DATA / "report-1.json").read_text().replace('"host"', '"node"')),
        lambda path: path.write_text((DATA / "report-1.json").read_text().replace("10.05,", "Infinity,")),
    ],
)
def test_a_damaged_or_special_file_is_skipped_with_one_line(tmp_path, capsys, spoil):
    for name in ("good", "bad"):
        (tmp_path / name).mkdir()
    shutil.copy(DATA / "report-1.json", tmp_path / "good/report.json")
    spoil(tmp_path / "bad/report.json")
    found, (line,) = summed(capsys, tmp_path)
    assert found["reports"] == 1 and "bad/report.json" in line


def test_no_reports_and_no_folder(tmp_path, capsys):
    assert main(["history", str(tmp_path)]) == 0 and "There is no report" in capsys.readouterr().out
    assert main(["history", str(tmp_path / "typo")]) == 1 and "There is no folder" in capsys.readouterr().err


def test_two_reports_of_one_stall_count_its_time_once(tmp_path, capsys, first):
    store(tmp_path / "one", first)
    store(tmp_path / "two", first)
    store(tmp_path / "two", {**first, "time": "2026-12-25T08:10:17+0000"}, "report-1.json")
    assert summed(capsys, tmp_path / "two")[0]["rank_hours"] == summed(capsys, tmp_path / "one")[0]["rank_hours"]
