"""Some of a run's events, as arrays."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from commlens.analysis.arrays import Groups, Integers
from commlens.analysis.ops.calls import RunArrays
from commlens.record import layout
from commlens.record.launches import Launches


class CallKeys(NamedTuple):
    """The distinct calls and peers of each process. They are far fewer than the events."""

    process_index: Integers
    call: Integers
    peer: Integers


class Events:
    """The recorded columns of some events, by process and then oldest first.

    A `process_index` is a process's place among the run's. It is the rank, if all have a record.
    """

    def __init__(self, launches: Launches, arrays: RunArrays) -> None:
        self.launches, self.arrays, self.calls = launches, arrays, arrays.calls
        self.columns = columns = launches.columns
        self.call = columns["call"].values
        self.number = columns["number"].values
        self.status = columns["status"].values
        self.timing = columns["timing"].values
        self.future_taken = columns["future_taken"].values != 0
        # The caller may have waited on the future, and that was not seen.
        self.unwatched = self.future_taken & ~columns["waited"].valid
        self.ok = self.status == layout.OK
        # It was followed to its end on a GPU, in a step outside the sample that is timed.
        observed = self.timing == layout.TIMINGS.index("observed")
        self.unsampled = observed & self.ok & ~columns["start_ns"].valid
        firsts = columns["process"].values.searchsorted(arrays.ranks)
        self.process_index = np.repeat(np.arange(len(firsts)), np.diff(firsts, append=len(self)))

        peer, source = self.calls.peer[self.call], columns["source"]
        self.peer = np.where(source.valid & (peer < 0), source.values, peer)
        keys = [self.process_index, *[self.peer] * bool(source.valid.any())]
        self.use = Groups.of(self.call, *(each for key in keys for each in self._finer(key)))
        self.uses = CallKeys(
            *(each[self.use.firsts] for each in (self.process_index, self.call, self.peer))
        )
        self.is_message = self.calls.is_message[self.call]

    def __len__(self) -> int:
        return len(self.call)

    def grouped_by(self, keys: Callable[[CallKeys], tuple[NDArray[Any], ...]]) -> Groups:
        """Groups the events by keys that follow from their use."""
        groups = Groups.of(*keys(self.uses))
        return Groups(groups.ids[self.use.ids], groups.count)

    def direction(self, call: Integers) -> Integers:
        return self.calls.sends[call] + 2 * self.calls.receives[call].astype(np.int64)

    def _finer(self, key: Integers) -> Iterator[Integers]:
        """Yields a key where a call does not settle it, which it nearly always does."""
        by_call = np.empty(len(self.calls.op), np.int64)
        by_call[self.call] = key
        if not (is_settled := by_call.take(self.call) == key).all():
            yield np.where(is_settled, -2, key)
