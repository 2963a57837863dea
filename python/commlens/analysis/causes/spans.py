"""The pieces of work about which a cause is asked for."""

import polars as pl

NEVER_NS = 2**63 - 1

Spans = pl.DataFrame
"""A row per piece of work: `process_index`, `start_ns` and `work_s`, on its rank's own clock.

launch_ns: when the host launched the op that follows it on a GPU, or else NEVER_NS.
slow: whether it is on the side that costs the job.
unit, position: a unit's pieces are compared together, with the other side's at their position.
"""
