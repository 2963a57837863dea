"""Has the monitor of `commlens run` analyse the job for a callback that logs the verdict."""

import math
import time

from commlens.capture.verdict_board import VerdictBoard
from commlens.monitor.monitor import Monitor, Snapshot
from commlens.monitor.status import LEAST_JUDGED, LiveStatus

# Even where the ranks use every core, this keeps a callback's cost under 0.5% of a step.
_SHARE_OF_A_CORE = 0.003
_RETRY_S = 0.5  # by which the pause grows until the first verdict: the monitor's own interval


class VerdictPoster:
    """Posts each new verdict once a rank has asked, and pauses in proportion to what that cost."""

    def __init__(self, board: VerdictBoard, monitor: Monitor) -> None:
        self._board, self._monitor, self._always = board, monitor, monitor.analyses
        self._due_s, self._retry_s = -math.inf, _RETRY_S
        self._posted: LiveStatus | None = None

    def look(self, *, thorough: bool, suspended: bool) -> Snapshot:
        """As `Monitor.look`, with an analysis of the last steps if one is due."""
        is_requested, began_s = self._board.is_requested() and not thorough, time.process_time()
        is_due = is_requested and time.monotonic() >= self._due_s
        self._monitor.analyses = self._always or is_due
        look = self._monitor.look(thorough=thorough, suspended=suspended)
        status = look.status if is_requested and look.status is not self._posted else None
        if status and (figures := _figures_of(status)):
            self._board.post(figures)
            self._posted = status
        if is_due:
            pause_s = (time.process_time() - began_s) / _SHARE_OF_A_CORE
            if self._posted is None:  # a short job should get a verdict too
                pause_s, self._retry_s = min(pause_s, self._retry_s), self._retry_s + _RETRY_S
            self._due_s = time.monotonic() + pause_s
        return look


def _figures_of(status: LiveStatus) -> dict[str, float]:
    """What no rank can know alone. It is empty unless all ranks' last steps could be compared."""
    verdict, budget = status.verdict, status.verdict.budget
    if verdict.judged_steps < LEAST_JUDGED or not (budget.parts and budget.splits_waits):
        return {}
    figures = {"step_s": sum(each.time_s for each in budget.parts)}
    for part in ("communication", "waiting", *["bubble"] * bool(budget.pipeline)):
        figures[f"{part}_s"] = sum((each.time_s for each in budget.parts if each.part == part), 0.0)
    straggler = next((each for each in verdict.slowdowns if each.kind == "rank"), None)
    if status.best_step_s is not None:
        figures["best_step_s"] = status.best_step_s
    if straggler or not verdict.doubt:
        figures["straggler_rank"] = float(straggler.ranks[0] if straggler else -1)
        figures["straggler_cost_s"] = straggler.cost_s if straggler else 0.0
    return figures
