"""The web pages, as headless Chromium shows them."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from tests.jobs import large_report
from tests.jobs.harness import LIMIT, ROOT, assert_ended

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
MARKUP = """"><img src=x onerror=alert(1)></pre><script>1</script>{{ 7 * 7 }}"""
# The pages allow no script, so one in a page around them measures them.
FRAME = """<iframe src="page.html" width="1000" height="300" onload="
const page = this.contentDocument, all = (query) => [...page.querySelectorAll(query)];
document.body.textContent = JSON.stringify({
    text: page.body.innerText,
    tags: all('*').map((node) => node.localName),
    links: all('[src], [href]').length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    height: page.documentElement.scrollHeight,
    stalls: all('.stall').map((node) => getComputedStyle(node).backgroundColor),
    lines: all('.chart polyline').map((node) => node.points.length),
    culprits: all('.branch.culprit').map((node) => node.innerText),
})"></iframe>"""


def shown(jobs, *command):
    written = jobs.command(*command, "--html", "page.html")
    assert written.returncode == 0, written.stderr
    (jobs.folder / "frame.html").write_text(FRAME)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["--no-proxy-server", "--allow-file-access-from-files", f"--user-data-dir={jobs.folder}/profile"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = ["chromium", *flags, "--dump-dom", (jobs.folder / "frame.html").as_uri()]
    dumped = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT, check=True).stdout
    page = json.loads(html.unescape(re.search("<body>(.*)</body>", dumped, re.DOTALL)[1]))
    assert not {"script", "img", "link"}.intersection(page["tags"]) and page["links"] == page["overflow"] == 0
    return page


def test_markup_in_notes_sections_names_and_exceptions_stays_text(jobs):
    outcome = jobs.run("reported.fails_with_markup", MARKUP, ranks=3, timeout=5, env={"HVDSAFE_NAME": MARKUP})
    assert_ended(outcome, "exception", [1], status=1)
    page = shown(jobs, "report")
    for text in (f"ValueError: {MARKUP}", f"report of {MARKUP}", f"file={MARKUP[:20]}", "rank 1: culprit"):
        assert text in page["text"]
    assert page["stalls"][0] not in page["stalls"][1:] and len(page["lines"]) == len(page["stalls"]) == 2
    assert "fails_with_markup" in page["culprits"][0]
    assert MARKUP in shown(jobs, "history")["text"]


def test_4096_ranks_fit_on_a_few_screens(jobs):
    large_report.write(jobs.reports / "large")
    page = shown(jobs, "report")
    assert "rank 2741: culprit" in page["text"] and "model.py:41 in load" in page["culprits"][0]
    assert "35 other places" in page["text"] and "No rank has" not in page["text"]
    assert page["height"] < 2200 and len(page["tags"]) < 2000


def test_a_report_of_the_first_release_has_a_page(jobs):
    page = shown(jobs, "report", ROOT / "tests/data/report-1.json")
    assert "Rank 1 is stuck." in page["text"] and "no step times" in page["text"] and len(page["stalls"]) == 2


def test_the_report_is_never_taken_for_the_page_to_write(jobs):
    shutil.copy(ROOT / "tests/data/report-1.json", jobs.folder / "report.json")
    refused = jobs.command("report", ".", "--html", "report.json")
    assert refused.returncode == 2 and json.loads((jobs.folder / "report.json").read_text())["cause"] == "stuck"
