"""Fills the page's template. The verdict and the tables are plain HTML; scripts draw the rest."""

import dataclasses
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

import jinja2
from markupsafe import Markup

from commlens.analysis.overview.building import Overview
from commlens.analysis.stats.caveats import ABOUT_FINDINGS
from commlens.analysis.stats.report import Report
from commlens.views import verdict
from commlens.views.diagnosis import last_text
from commlens.views.html.budget import budget_picture
from commlens.views.html.history import history_picture
from commlens.views.html.payload import packed, run_payload, step_payloads
from commlens.views.html.tables import MEANINGS, tables_of
from commlens.views.html.waits import MOST_BOXES, boxes_of
from commlens.views.job import sections_of, worlds_section
from commlens.views.outside_waits import outside_wait_lines
from commlens.views.terminal import summary_lines
from commlens.views.text import printable
from commlens.wording import hosts_text, plural, ranks_text, share_text, time_text

_MOST_WARNINGS, _MOST_TEXT = 50, 1000  # nobody reads more, and the JSON has all
# The page stays under the 10 MB that mail and chat accept.
_MOST_BYTES, _MARKUP_BYTES = 9_500_000, 1_500_000
_IN_BACKTICKS = re.compile("`([^`]+)`")


def page_html(report: Report, overview: Overview, paths: Sequence[str]) -> str:
    """`paths` are for the commands that the page suggests."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "shown": _shown,
        "prose": _prose,
        "time": time_text,
        "share": share_text,
        "ranks": ranks_text,
        "hosts": hosts_text,
        "plural": plural,
        "file": os.path.basename,
        "boxes": boxes_of,
        "last": last_text,
        "outside_wait_lines": outside_wait_lines,
    }
    run = packed(run_payload(report, overview))
    steps = step_payloads(overview, _MOST_BYTES - _MARKUP_BYTES - len(run))
    headline, *remarks = _verdict(report)
    warnings = [each for each in report.warnings if not each.startswith(ABOUT_FINDINGS)]
    return environment.get_template("report.html").render(
        report=report,
        overview=overview,
        headline=headline,
        budget=budget_picture(report),
        sections=list(filter(None, [worlds_section(report), *sections_of(report)])),
        history=history_picture(report),
        remarks=remarks,
        most_boxes=MOST_BOXES,
        warnings=warnings[:_MOST_WARNINGS],
        more_warnings=max(len(warnings) - _MOST_WARNINGS, 0),
        tables=[table for table in tables_of(report) if table.rows],
        has_messages=any(row.op in ("send", "recv", "all_to_all") for row in report.ops),
        packed={
            "run": run,
            "steps": steps,
            "firstStep": next(iter(steps), None),
            "named": overview.named,
            "findings": [dataclasses.asdict(each) for each in overview.findings.values()],
            "paths": printable(shlex.join(paths) if len(paths) < 4 else "PATH"),
            "meanings": MEANINGS,
        },
    )


def _verdict(report: Report) -> list[str]:
    """The headline, and what else there is to say beside the findings and slowdowns."""
    rest = [*verdict.what_if_lines(report), *verdict.remarks(report), *summary_lines(report)]
    if report.findings:
        first = report.findings[0]
        return [f"{'Suspected: ' * first.suspected}{first.message}", *rest]
    if report.slowdowns or report.budget:
        opening = verdict.opening(report) or f"{plural(len(report.slowdowns), 'slowdown')} found."
        rest = [opening, *rest]
    return [*filter(None, [verdict.coverage(report)]), *rest]


def _prose(text: str) -> Markup:
    """A sentence of a report, in which the commands that the terminal has in backticks are code."""
    pieces = _IN_BACKTICKS.split(_shown(text))
    return Markup().join(
        Markup("<code>{}</code>").format(piece) if index % 2 else piece
        for index, piece in enumerate(pieces)
    )


def _shown(text: str) -> str:
    return printable(text[:_MOST_TEXT])
