"""Fills the page's template. The verdict and the tables are plain HTML; scripts draw the rest."""

import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from commlens.analysis.hangs.findings import Finding
from commlens.analysis.hangs.sentences import op_text
from commlens.analysis.overview.building import Overview
from commlens.analysis.stats.caveats import ABOUT_FINDINGS
from commlens.analysis.stats.report import Report
from commlens.tables.process import ProcessState
from commlens.views import verdict
from commlens.views.diagnosis import last_text
from commlens.views.html.budget import budget_picture
from commlens.views.html.history import history_picture
from commlens.views.html.payload import packed, run_payload, step_payloads
from commlens.views.html.tables import MEANINGS, tables_of
from commlens.views.job import sections_of, worlds_section
from commlens.views.terminal import summary_lines
from commlens.views.text import printable
from commlens.wording import hosts_text, plural, ranks_text, share_text, time_text

_MOST_WARNINGS, _MOST_TEXT, _MOST_BOXES = 50, 1000, 12  # nobody reads more, and the JSON has all
# The page stays under the 10 MB that mail and chat accept.
_MOST_BYTES, _MARKUP_BYTES = 9_500_000, 1_500_000


class Box(NamedTuple):
    """Some ranks in the picture of who waits for whom."""

    ranks: str
    doing: str
    at_fault: bool
    waits_for: list[int]  # other boxes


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
        "shown": lambda text: printable(text[:_MOST_TEXT]),
        "time": time_text,
        "share": share_text,
        "ranks": ranks_text,
        "hosts": hosts_text,
        "plural": plural,
        "file": os.path.basename,
        "boxes": _boxes,
        "last": last_text,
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
        warnings=warnings[:_MOST_WARNINGS],
        more_warnings=max(len(warnings) - _MOST_WARNINGS, 0),
        tables=[table for table in tables_of(report) if table.rows],
        has_messages=any(row.op in ("send", "recv", "all_to_all") for row in report.ops),
        packed={
            "run": run,
            "steps": steps,
            "firstStep": next(iter(steps), None),
            "named": overview.named,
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


def _boxes(finding: Finding) -> list[Box]:
    at_fault, places = set(finding.ranks), finding.waits[:_MOST_BOXES]
    members = [set(place.ranks) for place in places]
    doing = [
        f"{'failed in' if place.status == 'failed' else 'in'} {op_text(place)}"
        + (f", for {time_text(place.age_s)}" if place.age_s else "")
        for place in places
    ]
    for ranks, text in _idle_ranks(finding, at_fault.difference(*members)):
        members.append(ranks)
        doing.append(text)
    boxes = []
    for index, (ranks, text) in enumerate(zip(members, doing, strict=True)):
        awaited: set[int] = set()
        if index < len(places):
            known = places[index].waits_for
            awaited = set(known or ()) if known or finding.kind == "stalled" else at_fault - ranks
        targets = [at for at, others in enumerate(members) if at != index and others & awaited]
        boxes.append(Box(ranks_text(sorted(ranks)), text, ranks <= at_fault, targets))
    return boxes


def _idle_ranks(finding: Finding, ranks: set[int]) -> Iterator[tuple[set[int], str]]:
    """Those at fault that aren't shown as waiting."""
    for side in finding.sides[:_MOST_BOXES]:
        if ours := ranks.intersection(side.ranks):
            ranks = ranks - ours
            yield ours, f"ran {op_text(side)}"
    if ranks:
        unseen = {
            ProcessState.NO_RECORD: "no record",
            ProcessState.KILLED: "waiting for nobody, until killed",
        }
        yield ranks, unseen.get(finding.state or ProcessState.RUNNING, "waiting for nobody")
