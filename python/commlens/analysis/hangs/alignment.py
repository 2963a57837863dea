"""Compares two ranks' sequences of calls, as a diff does. Equal numbers stand for the same call."""

from typing import NamedTuple

import numpy as np

from commlens.analysis.arrays import Integers

_MOST_SHIFTED = 64  # ops; whole steps that are left out show in a count instead
_MOST_SWAPPED = 64  # ops; calls that are further apart are hardly in one step
_ROUNDS = 5  # of a loop, that tell how long it usually is


class Shift(NamedTuple):
    """A gap in one sequence, after which the two agree again."""

    at: int  # the first place where the two differ
    left_out: int  # by the first sequence; below 0, by the second


class Count(NamedTuple):
    """How often a loop's call has run since the call that follows the loop."""

    now: int
    usual: int | None  # in the last rounds, if that was always the same
    rounds: int  # that there were


def in_others_terms(ours: Integers, theirs: Integers, until: int) -> Integers:
    """Rank 0 may always make a call from a line of its own. It gets the number of the others'."""
    mine, yours = ours[:until], theirs[:until]
    own = ~np.isin(mine, theirs) & ~np.isin(yours, ours)
    partners = dict(zip(mine[own].tolist(), yours[own].tolist(), strict=True))
    return np.array([partners.get(call, call) for call in ours.tolist()], np.int64)


def find_shifts(ours: Integers, theirs: Integers, trouble: int) -> list[Shift]:
    """The likeliest ways in which, from `trouble` or earlier, one is the other with a gap."""
    shared = min(len(ours), len(theirs))
    differing = np.flatnonzero(ours[:shared] != theirs[:shared])
    found = []
    for gap in range(1, _MOST_SHIFTED + 1):
        for sign, short, long in ((1, ours, theirs), (-1, theirs, ours)):
            end = max(min(len(short), len(long) - gap), 0)
            misfits = np.flatnonzero(short[:end] != long[gap : gap + end])
            places = differing[differing > misfits.max(initial=-1)]
            if not len(places) or places[0] > min(trouble, end - 1):
                continue
            # One odd call among many equal ones fits any gap, and explains nothing later.
            if places[-1] >= min(trouble, end) or len(places) > 1 or len(short) <= trouble:
                found.append(Shift(int(places[0]), sign * gap))
    best = min(((each.at, abs(each.left_out)) for each in found), default=None)
    return [each for each in found if (each.at, abs(each.left_out)) == best]


def swapped_length(ours: Integers, theirs: Integers, at: int) -> int:
    """How many calls from `at` on are the same ones in another order, or 0."""
    pairs = zip(*(each[at : at + _MOST_SWAPPED].tolist() for each in (ours, theirs)), strict=False)
    surplus: dict[int, int] = {}
    for length, (mine, yours) in enumerate(pairs, 1):
        surplus[mine] = surplus.get(mine, 0) + 1
        surplus[yours] = surplus.get(yours, 0) - 1
        if not any(surplus.values()):
            return length if length > 1 else 0
    return 0


def count_rounds(history: Integers, looped: int, following: int) -> Count:
    """Counts the calls `looped` in each round of a loop, which the call `following` ends."""
    totals = np.cumsum(history == looped)
    counts = np.diff(totals[history == following], prepend=0)
    now = int(totals[-1:].sum() - counts.sum())
    # A call that follows itself ends no round. The first round may be cut off, or be a warm-up.
    counts = counts[counts > 0] if now else counts
    lately = counts[len(counts) > 2 :][-_ROUNDS:]
    usual = int(lately[0]) if len(lately) and not np.ptp(lately) else None
    return Count(now, usual, len(counts))


def opens_round(history: Integers, call: int) -> bool:
    """Whether a loop could have ended before this call: it first ran before the last one did."""
    return bool(len(history) and (history == call).argmax() <= (history == history[-1]).argmax())


def breaks_routine(calls: Integers) -> bool:
    """Whether the last call comes where another has always come."""
    opens = np.flatnonzero(np.diff(calls, prepend=~calls[:1]) != 0)
    runs, lengths = calls[opens], np.diff(opens, append=len(calls))
    if len(runs) < 3:
        return False
    earlier = lengths[:-1][runs[:-1] == runs[-1]]
    if lengths[-1] > 1:
        is_routine = len(earlier) > 1 or list(earlier) == [1]
        return is_routine and not np.ptp(earlier) and lengths[-1] > earlier[0]
    before = np.flatnonzero(runs[:-2] == runs[-2])
    alike = lengths[before[runs[before + 1] == runs[-1]]]
    if not len(alike):
        return len(before) > 0
    return len(alike) > 1 and not np.ptp(alike) and lengths[-2] != alike[0]
