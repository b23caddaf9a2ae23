"""Fills the templates in this folder."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jinja2

from hvdsafe.model.frames import short_path
from hvdsafe.pages import stack_tree, timeline
from hvdsafe.report import render, totals
from hvdsafe.report.build import Report
from hvdsafe.util.text import printable, shorten

_ROWS = 30
_LATEST = 100


def _as_text(value: object) -> object:
    # What a template has made itself is markup. It has gone through here already.
    return printable(value) if type(value) is str else value


def _fill(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hvdsafe.pages", ""),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(most_common=totals.most_common, short_path=short_path, shorten=shorten)
    return environment.get_template(template).render(**values)


def of_report(report: Report) -> str:
    lanes = timeline.lanes(report)
    return _fill(
        "report.html",
        name=render.name_of(report),
        report=report,
        title=render.title(report),
        facts=render.facts(report),
        lanes=lanes,
        chart=timeline.step_chart(lanes.shown),
        branches=stack_tree.of(report),
        details=list(render.details(report, full=False)),
    )


def of_history(summed: Mapping[str, Any]) -> str:
    return _fill("history.html", summed=summed, title=totals.in_words(summed), most_rows=_ROWS, most_reports=_LATEST)
