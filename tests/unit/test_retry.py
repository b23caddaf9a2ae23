"""What `hvdsafe retry` decides: the causes, progress, pauses, and the history."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from hvdsafe.cli.main import main
from hvdsafe.model import saves
from hvdsafe.retry import command, history, history_text, progress, protocol, restart_causes
from hvdsafe.retry.history import AttemptRecord, History

DEFAULT = restart_causes.parse("default")


def failed(cause="stuck", *hosts, **more):
    return AttemptRecord(1, "2026-01-01T03:00:00+0000", 60.0, 75, cause, hosts=hosts, **more)


def test_the_causes():
    hangs = {"gpu_hang", "stuck", "input_stall", "frozen", "late", "init_timeout"}
    assert {*hangs, "gpu_error", "unreachable", "network", "manual", "unknown"} == DEFAULT
    assert restart_causes.parse(" Stuck, GPU-hang,") == {"stuck", "gpu_hang"}
    assert restart_causes.parse("default,crash") == {*DEFAULT, "crash", "killed"}


@pytest.mark.parametrize(("name", "advice"), [("kiled", "Did you mean 'killed'?"), ("", "Choose from: default")])
def test_a_bad_cause_starts_nothing(name, advice, capsys, tmp_path):
    assert main(["retry", "--on", name, "--", "touch", str(tmp_path / "started")]) == 2
    assert advice in capsys.readouterr().err and not (tmp_path / "started").exists()


@pytest.mark.parametrize(
    ("status", "returncode", "cause"),
    [(-9, 137, "killed"), (-9, 9, "killed"), (None, 137, "killed"), (-11, 139, "crash"), (None, 139, "crash")],
)
def test_a_killed_rank_is_told_from_other_crashes(status, returncode, cause):
    report = {"action": "abort", "cause": "crash", "culprits": [0], "ranks": [{"rank": 0, "status": status}]}
    assert restart_causes.cause_of(report, returncode) == cause


@pytest.mark.parametrize(("returncode", "cause"), [(137, "killed"), (9, "killed"), (143, "killed"), (-9, ""), (1, "")])
def test_without_a_report(returncode, cause):
    assert restart_causes.cause_of(None, returncode) == cause


def test_only_attempts_without_progress_count():
    advanced = failed(progress="it resumed")
    assert not command.reason_to_stop([failed(), failed()], DEFAULT, 3, 100)
    assert "no progress" in command.reason_to_stop([failed()] * 3, DEFAULT, 3, 100)
    assert not command.reason_to_stop([failed(), failed(), *[advanced] * 50, failed()], DEFAULT, 3, 100)
    assert "no progress" in command.reason_to_stop([failed(), advanced, failed(), failed()], DEFAULT, 3, 100)
    assert "--total" in command.reason_to_stop([advanced] * 100, DEFAULT, 3, 100)
    assert "last attempt" in command.reason_to_stop([advanced], DEFAULT, 1, 100)


def test_the_pause_grows_until_the_job_advances():
    assert [command.pause_after([failed()] * count, 2) for count in (1, 2, 3, 9, 5000)] == [2, 4, 8, 300, 300]
    assert command.pause_after([failed(), failed(), failed(progress="it resumed")], 2) == 2
    assert command.pause_after([failed()] * 3, 3600) == 3600


def test_the_worst_host_comes_first():
    records = [failed("unreachable", "lost"), *(failed("gpu_hang", host) for host in ("twice", "twice", "old", "new"))]
    records = [dataclasses.replace(record, points_to_hosts=True) for record in records]
    assert command.blamed_hosts(records) == ["lost", "twice", "new", "old"]


def test_a_host_is_left_out_for_the_program_s_fault_only_the_second_time():
    assert command.blamed_hosts([failed("stuck", host) for host in ("once", "twice", "twice")]) == ["twice"]


@pytest.mark.parametrize(
    ("cause", "gpu", "points_to_host"),
    [
        ("gpu_hang", None, True),
        ("unreachable", None, True),
        ("stuck", None, False),
        ("gpu_error", {"xids": [[13, "an error of the program"]]}, False),
        ("gpu_error", {"xids": [[48, "an error of the memory"]]}, True),
        ("crash", {"lost": True}, True),
    ],
)
def test_which_reports_point_to_the_host(cause, gpu, points_to_host):
    report = {"cause": cause, "culprits": [1], "ranks": [{"rank": 0, "gpu": {"lost": True}}, {"rank": 1, "gpu": gpu}]}
    assert restart_causes.points_to_hosts(report) == points_to_host


@pytest.mark.parametrize(
    ("notes", "advances"),
    [
        (["step=60", "step=120", "step=120"], [False, True, False]),
        (["step=900, epoch=1", "step=5, epoch=2"], [False, True]),
        (["step=60, global_step=60", "step=10, global_step=70"], [False, True]),
        (["step=60", "step=20", "step=40", "", "step=60"], [False] * 5),
        (["loss=1, time=5, batch_size=8, step_ms=3", "loss=2, time=9, batch_size=16, step_ms=4"], [False, False]),
        (["Epoch=1/90", "Epoch=2/90"], [False, True]),
        (["step=tensor(9)", "step=tensor(10)"], [False, True]),
    ],
)
def test_progress_by_notes(notes, advances):
    judge = progress.Progress()
    assert [bool(judge.add_attempt(text, progress.Files())) for text in notes] == advances


@pytest.mark.parametrize(
    ("told", "advances"),
    [
        (["saved a", "loaded a 1; saved a", "loaded a 2"], [False, True, True]),
        (["saved a", "saved a", "saved a"], [False] * 3),
        (["loaded a 1; saved a", "loaded a 1; saved a"], [False, False]),
        (["saved a", "loaded a 1; prepared a", "loaded a 2; prepared a"], [False, True, False]),
        (["saved a", "prepared a; loaded a 1; saved a"], [False, False]),
        (["saved a", "", "loaded a 1"], [False, False, True]),
        (["saved a", "loaded b 1"], [False, False]),
    ],
    ids=["resumes", "never loads", "pretrained", "saves at once", "loads its own", "fails in init", "another file"],
)
def test_progress_by_files(told, advances):
    judge, found = progress.Progress(), []
    for lines in told:
        files = progress.Files()
        for line in filter(None, lines.split(";")):
            files.add(*line.split())
        found.append(bool(judge.add_attempt("", files)))
    assert found == advances


def test_which_files_are_checkpoints():
    assert protocol.series_of("/r/step-9/e1_0.25.pt") == protocol.series_of("/r/step-10/e12_0.2.pt")
    assert protocol.series_of("/r/a/last.pt") != protocol.series_of("/r/b/last.pt")
    assert all(map(saves.may_hold_state, ["/r/logs/last.pt", "/dev/shm/state.pkl", "/r/dialog.h5", "/r/step.txt"]))
    others = [
        "/r/a.pyc",
        "/r/train.log",
        "/r/log_0.txt",
        "/r/history.json",
        "/h/.cache/x",
        "/r/wandb/a/b",
        "/proc/1/io",
    ]
    assert not any(map(saves.may_hold_state, others))


@pytest.mark.parametrize(
    ("records", "text"),
    [
        ([failed("stuck", "n7"), failed("gpu_hang", "n7")], "2 hangs, both on n7"),
        ([failed("stuck", "n1"), failed("late", "n7"), failed("stuck", "n7")], "3 hangs, 2 on n7, 1 on n1"),
        ([failed("stuck", "n7"), failed("stuck")], "2 hangs, 1 on n7"),
        ([failed("killed", "n2"), failed("")], "1 killed rank, on n2; 1 failure"),
    ],
)
def test_the_tally(records, text):
    assert history_text.tally(records) == text


def test_report_shows_the_history_of_its_own_job(tmp_path, capsys):
    (tmp_path / "second").mkdir()
    shutil.copy(Path(__file__).parents[1] / "data/report-1.json", tmp_path / "second/report.json")
    own = (failed("stuck", "n7", job="first"), failed("stuck", "n7", job="second", notes="file=\x1b[2J"))
    history.write(history.path_in(tmp_path, "own"), History(own, "gave_up", "that was the last attempt"))
    history.write(history.path_in(tmp_path, "other"), History((failed(job="third"),), "gave_up"))
    newer = history.path_in(tmp_path, "newer")
    newer.write_text('{"format": 2}')
    assert main(["report", str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert "Attempts: 2 hangs, both on n7. retry gave up: that was the last attempt." in shown and "\x1b" not in shown
    assert main(["report", str(tmp_path), "--json"]) == 0
    assert [entry["job"] for entry in json.loads(capsys.readouterr().out)["retry"]["attempts"]] == ["first", "second"]
    assert main(["report", str(newer)]) == 1 and "Upgrade hvdsafe" in capsys.readouterr().err
