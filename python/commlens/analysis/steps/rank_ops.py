"""One rank's ops in their order, from which the steps of a whole job are told."""

from typing import NamedTuple

import numpy as np

from commlens.analysis.arrays import Flags, Integers
from commlens.analysis.ops.events import Events


class RankOps(NamedTuple):
    """The columns of one rank's ops from which steps are inferred."""

    kind: Integers  # equal for ops that are the same call but for their size
    bytes: Integers
    launch_ns: Integers
    begin_ns: Integers
    end_ns: Integers  # or else the begin
    trains: Flags  # it is of a kind that carries gradients or activations
    is_bucket: Flags  # as one of DDP's is: an all-reduce whose future was taken
    is_broadcast: Flags
    whole: bool  # the record has dropped none

    @classmethod
    def of(cls, events: Events) -> "RankOps":
        calls, call = events.calls, events.call
        launch, start, end = (events.columns[name] for name in ("launch_ns", "start_ns", "end_ns"))
        begin_ns = np.select(
            [start.valid, events.unsampled], [start.values, end.values], launch.values
        )
        return cls(
            kind=events.grouped_by(lambda uses: (calls.position_key[uses.call], uses.peer)).ids,
            bytes=np.maximum(calls.bytes, 0)[call],
            launch_ns=launch.values,
            begin_ns=begin_ns,
            end_ns=np.where(end.valid, end.values, begin_ns),
            trains=(calls.reduces | calls.is_message)[call],
            is_bucket=events.future_taken & (calls.reduces & calls.waits_seen)[call],
            is_broadcast=calls.broadcasts[call],
            whole=bool(events.number[0] == 0),
        )

    def take(self, rows: Integers) -> "RankOps":
        if len(rows) == len(self.kind):
            return self
        return RankOps._make([*(column[rows] for column in self[:-1]), self.whole])
