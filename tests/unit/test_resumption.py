"""What a rank tells `hvdsafe retry` of its files. An audit hook cannot be removed, so each run is a process."""

import os
import re
import subprocess
import sys

import pytest

from hvdsafe.retry import progress, protocol

pytestmark = pytest.mark.skipif(sys.version_info < (3, 8), reason="needs audit hooks")

PROGRAM = """
import glob, os, tempfile, hvdsafe
from hvdsafe.retry import resumption
resumption.follow_under_retry(True)
number = os.environ["HVDSAFE_ATTEMPT"]
def write(path, mode="w"):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, mode) as file:
        file.write("x" * int(number))
for path in sorted(glob.glob({loads!r}))[-1:]:
    open(path).close()
for _ in range(5):
    hvdsafe.step()
{saves}
"""


@pytest.mark.parametrize(
    ("saving", "loads", "resumes"),
    [
        ("write('last.pkl')", "last.pkl", True),
        ("write(f'e{number}/state.pkl')", "e*/state.pkl", True),
        ("write('partial/state.pkl'); os.rename('partial', f'e{number}')", "e*/state.pkl", True),
        ("write(f'e{number}.pkl'); os.symlink(f'e{number}.pkl', 'new'); os.replace('new', 'last')", "last", True),
        ("write('last.pkl')", "nothing", False),
        ("write('results.txt', 'a')", "results.txt", False),
        ("write('.cache/data.pkl')", ".cache/*", False),
        ("tempfile.NamedTemporaryFile(dir='.').close()", "settings.json", False),
    ],
)
def test_ways_to_save(tmp_path, saving, loads, resumes):
    judge, found = progress.Progress(), []
    for attempt in "123":
        (tmp_path / "settings.json").write_text(attempt * int(attempt))
        given = {
            protocol.TOKEN_VARIABLE: "token",
            protocol.CARRIERS["HVDSAFE_ATTEMPT"]: attempt,
            protocol.SAVED_VARIABLE: ",".join(judge.awaited_series),
        }
        command = [sys.executable, "-c", PROGRAM.format(loads=loads, saves=saving)]
        log = subprocess.run(
            command, env={**os.environ, **given}, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=True
        ).stderr
        files = progress.Files()
        for line in re.findall("hvdsafe retry token (.*)", log):
            files.add(*line.split())
        found.append(bool(judge.add_attempt("", files)))
    assert found == [False, resumes, resumes]
