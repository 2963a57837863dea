"""Where on the timeline the findings of `check` lie: their steps, and the ops that they name."""

from collections.abc import Iterator

import polars as pl

from commlens.analysis.hangs.findings import Finding, Place
from commlens.analysis.stats.report import Report


def own_findings(report: Report) -> dict[int, Finding]:
    """By their place in the report, the findings in the world whose steps the page shows."""
    return {
        index: each
        for index, each in enumerate(report.findings)
        if each.world in (None, report.worlds[0].name)
    }


def _waits(finding: Finding) -> list[Place]:
    """Those in the op that the finding itself names come first."""
    named = finding.op, finding.group, finding.seq
    return sorted(finding.waits, key=lambda each: (each.op, each.group, each.seq) != named)


def step_of(finding: Finding) -> int | None:
    """The step in which ranks wait because of a finding, or else the one in which it began."""
    return next((each.step for each in _waits(finding) if each.step is not None), finding.step)


def unfinished_steps(report: Report) -> list[int]:
    """The steps in which some rank is held up for good, even if others have ended them."""
    return [
        place.step
        for finding in own_findings(report).values()
        for place in finding.waits
        if place.step is not None and not set(place.ranks).isdisjoint(finding.held_up)
    ]


def with_findings(events: pl.DataFrame, report: Report) -> pl.DataFrame:
    """Adds to an `event_table` the index of the first `finding` that names each event.

    `mention` counts the named events in the findings' order, which begins nearest to the fault.
    """
    keys = ["process", "op", "group", "seq", "peer"]
    rows = [(*op, index) for index, each in own_findings(report).items() for op in _named(each)]
    schema = events.select(*keys, finding=pl.lit(0)).schema
    named = pl.DataFrame(rows, schema, orient="row").with_row_index("mention")
    # Ops without numbers can't be told apart, but for those that never finished.
    is_told = pl.col("seq").is_not_null() | (pl.col("status") != "ok")
    return events.join(
        named.unique(keys, keep="first"), keys, "left", nulls_equal=True, maintain_order="left"
    ).with_columns(pl.when(is_told).then(pl.col("finding", "mention")))


def _named(finding: Finding) -> Iterator[tuple[object, ...]]:
    for place in (*_waits(finding), *finding.sides):
        yield from ((rank, place.op, place.group, place.seq, place.peer) for rank in place.ranks)
    # A rank at fault may have launched the collective too, as one whose GPU is stuck has.
    yield from ((rank, finding.op, finding.group, finding.seq, None) for rank in finding.ranks)
