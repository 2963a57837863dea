"""The page's picture of a whole run whose record has wrapped: step time, and the incidents."""

from typing import NamedTuple

from commlens.analysis.stats.report import Report
from commlens.views.job import incident_text

_LEAST_WIDTH = 0.3  # in percent of the picture, so that an incident of one step shows


class Band(NamedTuple):
    """Some steps, in percent of the picture's width."""

    left: float
    width: float
    title: str


class HistoryPicture(NamedTuple):
    """It is drawn in a box of 100 by 100, with the longest steps at the top."""

    points: str
    longest_s: float
    last_step: int
    incidents: list[Band]
    full: Band


def history_picture(report: Report) -> HistoryPicture | None:
    if not (report.dropped and (history := report.history) and history.step_times):
        return None
    longest_s = max(max(each.step_s for each in history.step_times), 1e-9)

    def band(first: int, last: int, title: str) -> Band:
        width = max(100 * (last + 1 - first) / history.steps, _LEAST_WIDTH)
        return Band(round(100 * first / history.steps, 3), round(width, 3), title)

    points = (
        f"{100 * step / history.steps:.3f},{100 - 100 * each.step_s / longest_s:.2f}"
        for each in history.step_times
        for step in (each.first_step, each.last_step + 1)
    )
    return HistoryPicture(
        " ".join(points),
        longest_s,
        history.steps - 1,
        [band(each.first_step, each.last_step, incident_text(each)) for each in history.incidents],
        band(history.first_full_step, history.steps - 1, "These steps are on record in full."),
    )
