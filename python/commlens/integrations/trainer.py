"""The callback for Transformers' Trainer."""

import sys
import traceback
from typing import Any

import transformers
from transformers.trainer_callback import CallbackHandler

from commlens.integrations.figures import Figures


class TrainerCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Adds the step time and budget to each training log, and so to whatever `report_to` names."""

    _figures: Figures | None = None  # only on the rank that logs

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            self._figures = Figures(state.global_step)
            self._go_before_the_loggers()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        # An evaluation's logs, and the summary of the run, have no "loss".
        if self._figures and logs and "loss" in logs:
            figures = self._figures.until(state.global_step)
            for each in (logs, *state.log_history[-1:]):
                each.update(figures)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._figures:
            self._figures.finish(state.global_step)

    def _go_before_the_loggers(self) -> None:
        """Trainer calls its loggers before a user's callbacks, and hands those no way to itself."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if isinstance(handler := frame.f_locals.get("self"), CallbackHandler):
                # A new list, since the handler is in a loop over the old one.
                handler.callbacks = sorted(handler.callbacks, key=lambda each: each is not self)
                return
