"""The page's first picture: a step's budget as stacked bars."""

from collections.abc import Sequence
from typing import NamedTuple

from commlens.analysis.stats.report import Report
from commlens.analysis.whatif.findings import BudgetPart
from commlens.views.budget import OF_GROUPS, rows_of

_MOST_STAGES = 16  # bars, which then still fit on a screen with the verdict


class Piece(NamedTuple):
    """One part of a bar."""

    part: str
    name: str
    time_s: float
    share: float


class BudgetPicture(NamedTuple):
    """The bar of the whole job, and then one for each pipeline stage."""

    bars: list[tuple[str, list[Piece]]]
    more_stages: int


def budget_picture(report: Report) -> BudgetPicture | None:
    if not report.budget:
        return None
    stages = report.stage_budgets[:_MOST_STAGES]
    bars = [("step", report.budget), *((f"stage {each.stage}", each.budget) for each in stages)]
    return BudgetPicture(
        [(name, _pieces(budget, splits=report.budget_splits_waits)) for name, budget in bars],
        len(report.stage_budgets) - len(stages),
    )


def _pieces(budget: Sequence[BudgetPart], *, splits: bool) -> list[Piece]:
    step_s = sum(each.time_s for each in budget)
    words = OF_GROUPS if splits else OF_GROUPS | {"communication": "transfer or waiting"}
    has_phases = any(each.part in ("forward", "backward", "optimizer") for each in budget)
    names = {"other": "other compute" if has_phases else "compute"}
    return [
        Piece(
            part,
            f"{row.name} {words[part]}" if row.is_group else names.get(part, part),
            time_s,
            time_s / step_s,
        )
        for row in rows_of(budget)
        for part, time_s in row.times_s.items()
    ]
