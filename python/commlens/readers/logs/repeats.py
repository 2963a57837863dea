"""Finds the set-up lines of NCCL's that only repeat others, and so need not be parsed.

Any other line counts each time: a restarted job can fail in the same words, and containers give
ranks on several hosts the same pid.
"""

import numpy as np
import polars as pl

# NCCL prints a link once for each channel and peer. Past the first channel only its kind matters.
_LATER_CHANNEL = r"Channel (?:0[1-9]|[1-9]\d+)(?:/\d)? : \d+\[\w+\] -> \d+"
# The ranks' lines are interleaved, so a repeat can be far away. This is a few dozen lines for each
# of 16,384 ranks, in 4 MiB. A line that was forgotten is only parsed again.
_REMEMBERED_LINES = 2**19


class SetUpRepeats:
    """Remembers the set-up lines of all the parts of a log that it has been given."""

    def __init__(self) -> None:
        self._hashes = np.zeros(_REMEMBERED_LINES, np.uint64)

    def among(self, lines: pl.Series) -> pl.Series:
        hashes = lines.str.replace(_LATER_CHANNEL, "").hash()
        values = hashes.to_numpy()
        slots = values % np.uint64(_REMEMBERED_LINES)
        is_known = pl.Series(self._hashes[slots] == values) | ~hashes.is_first_distinct()
        self._hashes[slots] = values
        return is_known & lines.str.contains("NCCL INFO ", literal=True)
