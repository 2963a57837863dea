"""What every framework's callback logs."""

import os

from commlens.capture import controls, settings, verdict_board
from commlens.capture.step_metrics import metrics
from commlens.errors import warn

# By then a step has been measured, even where DDP's set-up is the job's first op on its GPU.
_STEPS_TO_MEASURE = 5
# The first verdict stands for a while, so it should rest on more than the warm-up.
_STEPS_TO_JUDGE = 10


class Figures:
    """Gives the rank that logs its own figures since it last logged, and each new verdict once."""

    def __init__(self, first_step: int) -> None:
        self._first_step = self._logged_step = first_step
        path = os.environ.get(verdict_board.VARIABLE, "")
        self._board = verdict_board.VerdictBoard(path, settings.run_ids())
        self._verdict: dict[str, float] = {}
        self._has_asked = False

    def until(self, step: int) -> dict[str, float]:
        """`step` counts the steps that have ended."""
        if step <= self._logged_step:
            return {}
        own, self._logged_step = metrics(last=step - self._logged_step), step
        own.pop("steps", None)
        if own and not self._has_asked and step - self._first_step >= _STEPS_TO_JUDGE:
            self._has_asked = True
            self._board.request()
        figures = {f"commlens/{name}": value for name, value in own.items()}
        if self._has_asked and (verdict := self._board.verdict()) and verdict != self._verdict:
            self._verdict = verdict
            figures |= {f"commlens/job/{name}": value for name, value in verdict.items()}
        return figures

    def finish(self, step: int) -> None:
        """Says why the charts are empty, if they are."""
        has_stepped = step - self._first_step >= _STEPS_TO_MEASURE
        if has_stepped and controls.is_enabled() and not metrics():
            warn(
                "the callback had no step to log. It needs a job that uses torch.distributed, and "
                "on a GPU it needs NCCL with device timing"
            )
