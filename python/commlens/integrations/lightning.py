"""The callback for PyTorch Lightning."""

import importlib.util
import sys
from typing import Any

from commlens.integrations.figures import Figures

_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}


def _callback_classes() -> list[type]:
    """Lightning comes under two names, and a Trainer refuses a callback that is only the other's.

    Until the job has imported one, it may be about to use either.
    """
    names = [name for name in _PACKAGES if name in sys.modules]
    names = names or [name for name in _PACKAGES if importlib.util.find_spec(name)]
    return [importlib.import_module(_PACKAGES[name]).Callback for name in names or ["lightning"]]


class LightningCallback(*_callback_classes()):  # type: ignore[misc]
    """Logs the step time and budget to each of the Trainer's loggers, every `log_every_n_steps`."""

    _figures: Figures | None = None  # only on the rank that logs
    _global_step = 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.is_global_zero and trainer.loggers and trainer.log_every_n_steps:
            self._figures, self._global_step = Figures(_logged_step(trainer)), trainer.global_step

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        # A batch whose gradients are only accumulated ends no step.
        if not self._figures or trainer.global_step == self._global_step:
            return
        self._global_step, step = trainer.global_step, _logged_step(trainer)
        if (step + 1) % trainer.log_every_n_steps == 0 and (logs := self._figures.until(step + 1)):
            for logger in trainer.loggers:
                logger.log_metrics(dict(logs), step=step)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._figures:
            self._figures.finish(_logged_step(trainer))


def _logged_step(trainer: Any) -> int:
    """The x axis of Lightning's own logs. `global_step` counts each optimizer's steps apart."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)
