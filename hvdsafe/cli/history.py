"""`hvdsafe history`: sums up the reports in some folders."""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hvdsafe.cli import files, jobs
from hvdsafe.errors import FileError
from hvdsafe.jobdir import store
from hvdsafe.pages import pages
from hvdsafe.report import totals
from hvdsafe.report.totals import Incident
from hvdsafe.util.text import printable, shorten

_DEPTHS = ("", "*/", "*/*/")  # a job's folder, a folder of jobs, and the folder in which they were started
_NAME = re.compile(r"report(-\d+)?\.json")
_ROWS = 15


def main(given: argparse.Namespace) -> int:
    for folder in given.folders:
        if not Path(folder).is_dir():
            raise FileError(f"There is no folder {folder}. Give the folders that hold your jobs' reports.")
    folders = [Path(folder) for folder in given.folders] or [jobs.default_base()]
    summed = totals.of(list(_incidents(folders)))
    if given.html:
        print(files.write_page(given.html, pages.of_history(summed)), end="")
    elif given.json:
        print(json.dumps(summed))
    elif not summed["reports"]:
        print(printable(f"There is no report in {', '.join(map(str, folders))}. A healthy job leaves none."))
    else:
        print(*map(printable, _lines(summed)), sep="\n")
    return 0


def _incidents(folders: Sequence[Path]) -> Iterator[Incident]:
    found = [path for folder in folders for depth in _DEPTHS for path in folder.glob(f"{depth}report*.json")]
    for path in sorted({path.parent.resolve() / path.name for path in found if _NAME.fullmatch(path.name)}):
        try:
            yield totals.incident(store.read_report(path), str(path))
        except FileError as error:
            print(printable(f"hvdsafe history: skipping a file. {error}"), file=sys.stderr)
        except store.DAMAGE as error:
            print(printable(f"hvdsafe history: skipping a file. {path} is damaged ({error!r})."), file=sys.stderr)


def _lines(summed: dict[str, Any]) -> Iterator[str]:
    yield totals.in_words(summed)
    for title, rows in (("cause", summed["by_cause"]), ("host", summed["by_host"])):
        width = max(len(shorten(name, 40)) for name in [title, *(row[title] for row in rows[:_ROWS])])
        if rows:
            yield ""
            yield f"{title:<{width}}  reports  rank-hours  latest      {'hosts' if title == 'cause' else 'causes'}"
        for row in rows[:_ROWS]:
            figures = f"{row['reports']:>7}  {row['rank_hours']:>10,.2f}  {row['latest'][:10]:<10}"
            yield f"{shorten(row[title], 40):<{width}}  {figures}  {totals.most_common(row['with'])}".rstrip()
        if rows[_ROWS:]:
            yield f"{len(rows) - _ROWS} more are not shown; --json has them all"
