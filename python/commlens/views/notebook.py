"""Results as a notebook shows them. The HTML sets no text colour, so it suits any theme."""

import html
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from commlens.analysis.hangs.findings import Check
from commlens.analysis.stats.diff import Diff
from commlens.analysis.stats.report import Report
from commlens.display import html_of, text_of
from commlens.tables.job import Tables
from commlens.views.budget import budget_lines, detail_text, rows_of
from commlens.views.changes import diff_text
from commlens.views.diagnosis import check_text
from commlens.views.terminal import report_text
from commlens.views.text import printable, warning_lines
from commlens.wording import hosts_text, plural, share_text, time_text

_BAR_PX = 240  # for the whole step, which leaves room for the names beside it
_CELL_STYLE = "text-align:left;padding:0.2em 0.6em"
_PAGE_PX = 720  # about a laptop's window; the frame's corner drags it taller
# Otherwise a notebook takes what stands between two dollar signs for a formula.
_NO_FORMULAS = 'class="tex2jax_ignore mathjax_ignore"'

text_of.register(Report, report_text)
text_of.register(Check, check_text)
text_of.register(Diff, diff_text)


class Page(NamedTuple):
    """A report, and the same as one HTML file that needs no network. A notebook shows it inline."""

    report: Report
    html: str

    def __repr__(self) -> str:
        return f"{report_text(self.report)}\n\nThe page itself is in `.html`."

    def _repr_html_(self) -> str:
        """The frame keeps the page's styles and scripts apart from the notebook's."""
        style = f"width:100%;height:{_PAGE_PX}px;border:0;resize:vertical"
        return (
            f'<iframe title="commlens report" sandbox="allow-scripts" style="{style}" '
            f'srcdoc="{html.escape(self.html)}"></iframe>'
        )


def run_text(tables: Tables, paths: Sequence[str]) -> str:
    """Says what was loaded, with no analysis, since that can take a large run minutes."""
    lines = [f"A run from {', '.join(paths)}."]
    for world in (tables, *tables.other_worlds):
        states = Counter(each.state.value for each in world.processes)
        hosts = hosts_text(sorted({each.host for each in world.processes} - {""}))
        lines.append(
            f"{f'{world.world} has' if tables.other_worlds else 'It has'} "
            f"{plural(sum(each.events for each in world.store.index), 'event')} of "
            f"{plural(len(world.processes), 'rank')} "
            f"({', '.join(f'{count:,} {state}' for state, count in states.items())})"
            f"{hosts and f' on {hosts}'}."
        )
    hints = [
        ".report() says why it is slow, .check() why it hung, and .page() draws it.",
        ".steps has a row for each step and rank, and .events for each op and rank.",
    ]
    parts = [list(map(printable, lines)), hints, warning_lines(tables.warnings)]
    return "\n\n".join("\n".join(each) for each in parts if each)


def text_html(text: str) -> str:
    """The first line, which is the answer, stands out above the evidence."""
    answer, _, evidence = text.strip("\n").partition("\n")
    return (
        f"<div {_NO_FORMULAS}><p><strong>{html.escape(answer)}</strong></p>{_pre(evidence)}</div>"
    )


def _pre(text: str) -> str:
    text = html.escape(text.strip("\n"))
    return text and f'<pre {_NO_FORMULAS} style="white-space:pre-wrap">{text}</pre>'


@html_of.register(Check)
@html_of.register(Diff)
def _as_printed(result: Check | Diff) -> str:
    return text_html(text_of(result))


@html_of.register
def _report_html(report: Report) -> str:
    """As in the terminal, but with bars in place of the budget's lines."""
    rows, text = rows_of(report.budget), report_text(report)
    if not rows:
        return text_html(text)
    lines = list(budget_lines(report))[: len(rows)]
    before, _, after = text.partition("\n".join(printable(f"  {each}") for each in lines))
    step_s, table = sum(row.time_s for row in rows), []
    for row in rows:
        share, colour = row.time_s / step_s, "#d9480f" if row.is_group else "#1c7ed6"
        bar = f'<div style="width:{share * _BAR_PX:.0f}px;height:1em;background:{colour}"></div>'
        name, detail = (html.escape(printable(x)) for x in (row.name, detail_text(row, report)))
        cells = [name, time_text(row.time_s), share_text(share), bar, detail]
        table.append("".join(f'<td style="{_CELL_STYLE}">{cell}</td>' for cell in cells))
    body = "".join(f"<tr>{cells}</tr>" for cells in table)
    return f"{text_html(before)}<table {_NO_FORMULAS}>{body}</table>{_pre(after)}"
