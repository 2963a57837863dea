"""What mending each suspect would gain, and which are worth naming."""

from collections.abc import Iterable, Sequence

import numpy as np

from commlens.analysis.arrays import Floats
from commlens.analysis.whatif.replay import Change, Replay
from commlens.analysis.whatif.suspects import Suspect

_HIDDEN = 3  # times its floor, for a suspect that costs something only once the others are mended
_UNEVEN_WORK = ("rank", "stage", "imbalance", "pause")


class Gains:
    """As shares of the unchanged replay's step. A suspect is known by its place in the list.

    `alone` is what each gains by itself, and `last` what it gains after the other faults.
    """

    def __init__(self, replay: Replay, suspects: Sequence[Suspect]) -> None:
        self._replay, self._suspects = replay, suspects
        self._known: dict[frozenset[int], float] = {}
        each = [frozenset([index]) for index in range(len(suspects))]
        # What one transfer gains would otherwise count the waits that it hides, too.
        faults = frozenset(i for i, one in enumerate(suspects) if one.kind != "communication")
        others, both = [faults - one for one in each], [faults | one for one in each]
        self._replay_all([frozenset(), *each, *others, *both])
        self.unchanged_s = self._known[frozenset()]
        self.alone = self._gains(each)
        self.last = self._gains(both) - self._gains(others)

        kept = [
            index
            for index, suspect in enumerate(suspects)
            if self.alone[index] >= suspect.least_share
            or (index in faults and self.last[index] >= _HIDDEN * suspect.least_share)
        ]
        self.kept = sorted(kept, key=lambda index: -round(float(self.alone[index]), 9))
        uneven = frozenset(index for index in kept if suspects[index].kind in _UNEVEN_WORK)
        self._replay_all([uneven, frozenset(kept)])
        self.balanced, self.best = self._gains([uneven, frozenset(kept)]).tolist()

    def _replay_all(self, sets: Iterable[frozenset[int]]) -> None:
        fresh = [each for each in dict.fromkeys(sets) if each not in self._known]
        changes = [
            sum((self._suspects[i].change for i in sorted(each)), Change()) for each in fresh
        ]
        self._known |= zip(fresh, self._replay.step_s(changes).tolist(), strict=True)

    def _gains(self, sets: Sequence[frozenset[int]]) -> Floats:
        gained_s = self.unchanged_s - np.array([self._known[mended] for mended in sets])
        return gained_s / self.unchanged_s if self.unchanged_s > 0 else np.zeros(len(sets))
