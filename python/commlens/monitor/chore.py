"""Keeps work that is repeated to a share of a core, since the job needs the rest."""

import contextlib
import math
import time
from collections.abc import Iterator


class Chore:
    """Work that is followed by enough of a pause to keep it to a share of a core."""

    def __init__(self, share: float) -> None:
        self._share, self.due_s = share, -math.inf

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.due_s

    @contextlib.contextmanager
    def doing(self, least_pause_s: float = 0) -> Iterator[None]:
        began_s = time.process_time()
        try:
            yield
        finally:
            spent_s = time.process_time() - began_s
            self.due_s = time.monotonic() + max(spent_s * (1 / self._share - 1), least_pause_s)
