"""Finds the desync behind a mismatch or a hang: a call that some ranks made more often than others.

Ops are matched by number, so one that is left out pairs all later ones wrongly, and the first that
visibly differs is only a symptom. docs/reference/check.md says which side is then at fault.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from commlens.analysis.arrays import Integers
from commlens.analysis.chance import LEAST_STEPS
from commlens.analysis.hangs import alignment
from commlens.analysis.hangs.alignment import Count, Shift
from commlens.analysis.hangs.job import Job, Row
from commlens.analysis.hangs.sequences import Sequence, sequences_of
from commlens.tables.ranges import FORWARD


@dataclass(frozen=True)
class Desync:
    """At the first op where they differ, the `long` side made a call that the `short` left out."""

    field: str
    short: list[Row]
    long: list[Row]
    at_fault: list[int]
    counts: tuple[int, int] = (0, 0)  # of that call in this round of its loop, by each side
    usual: int | None = None  # in earlier rounds
    left_out: int | None = None  # ops, where later ones show that
    new_side: list[Row] | None = None  # if one side's call had never been made before
    ran_forward: bool = False  # the short side had, since its last backward pass
    within_step: bool = False  # one step of the side at fault has the call more or less often
    agreed: Row | None = None  # the op before
    rounds: int | None = None  # of the outer loop before this one, if the record has them all


def find_desync(job: Job, ours: list[int], theirs: list[Row], symptom: str | None) -> Desync | None:
    """`ours` differ from `theirs` in the field `symptom`, or never reached their op."""
    sequence_key, seq = theirs[0].sequence_key, theirs[0].seq or 0
    # Rank 0 is the likeliest to have lines of its own.
    pair = sequences_of(job, sequence_key, (max(ours), max(row.rank for row in theirs)), seq)
    if pair is None:
        return None
    trouble = seq - pair[0].first_seq
    if (
        trouble < 0
        or len(pair[1].calls) <= trouble
        or (len(pair[0].calls) > trouble) != bool(symptom)
    ):
        return None
    # A loop over parameters makes all its calls from one line, and only their sizes differ.
    for by_size in (False, True) if symptom == "shape" else (False,):
        mine, yours = (each.sized if by_size else each.calls for each in pair)
        mine = alignment.in_others_terms(mine, yours, trouble)
        comparison = _Comparison(job, pair, (mine, yours), ours, sequence_key)
        if desync := comparison.explain(trouble, symptom, by_size=by_size):
            return desync
    return None


class _Comparison:
    """Compares two ranks' calls in one group. Side 0 is ours, and side 1 theirs."""

    def __init__(
        self,
        job: Job,
        pair: list[Sequence],
        calls: tuple[Integers, Integers],
        ours: list[int],
        sequence_key: int,
    ) -> None:
        self._job, self._pair, self._calls = job, pair, calls
        self._ours, self._sequence_key = set(ours), sequence_key

    def explain(self, trouble: int, symptom: str | None, *, by_size: bool) -> Desync | None:
        mine, yours = self._calls
        shifts = alignment.find_shifts(mine, yours, trouble)
        shifts = [each for each in shifts if symptom or each.left_out > 0]
        at = shifts[0].at if shifts else trouble
        if at == len(mine) or mine[at] == yours[at]:
            return None
        sides, is_new = self._sides(at), [own[at] not in yours[:at] for own in self._calls]
        if not shifts and alignment.swapped_length(mine, yours, at):
            return self._swap(at, sides)
        # One call in the place of another is no desync.
        replaced = all(is_new) or symptom not in ("op", "shape") or (by_size and any(is_new))
        if replaced and not shifts:
            return None
        short, count = self._choose_loop(at, shifts, is_new)
        long, left_out = 1 - short, abs(shifts[0].left_out) if shifts else None
        is_new[short] &= not is_new[long]  # the long side reached that call too, only later
        goes_on = bool(shifts) or (is_new[long] and self._is_same_batch(long, at))
        changed = odd_step = None if is_new[long] else self._side_with_odd_step(at, long)
        if changed is None:
            changed = self._changed(at, short, count, is_new, sides, goes_on=goes_on)
            ends_a_loop = not (by_size or (goes_on and (not count.now or is_new[long])))
            if ends_a_loop and self._is_even(at, sides, is_new):
                changed = None
        if by_size and changed is None:
            return None
        new_side = sides[is_new.index(True)] if any(is_new) else None
        is_one_call = count.now == 0 or [row.rank for row in new_side or ()] == [0]
        return Desync(
            field=_field_of_one_call(sides, fitted=at < trouble) if is_one_call else "count",
            short=sides[short],
            long=sides[long],
            at_fault=_ranks_of(sides, changed),
            counts=(count.now, count.now + self._run_length(at, long, left_out)),
            usual=count.usual,
            left_out=left_out,
            new_side=new_side,
            ran_forward=self._ran_forward(short, at),
            agreed=self._row(short, at - 1) if at else None,
            within_step=odd_step is not None,
            rounds=count.rounds if count.usual and self._pair[0].first_seq == 1 else None,
        )

    def _is_even(self, at: int, sides: list[list[Row]], is_new: list[bool]) -> bool:
        """Half of the ranks have ended a loop. Either half may be right, whatever came before.

        It is not that if the record shows why one side made a new call: it is rank 0, a forward
        pass of DDP, or a single rank that had just gone to its loader.
        """
        for side, rows in enumerate(sides):
            if is_new[side] and rows[0].purpose == "ddp_buffers":
                return False
            if is_new[side] and len(rows) == 1:
                last = self._row(side, at - 1) if at else None
                if rows[0].rank == 0 or (last and self._job.has_asked_loader(last, rows[0])):
                    return False
        return len(sides[0]) == len(sides[1])

    def _choose_loop(self, at: int, shifts: list[Shift], is_new: list[bool]) -> tuple[int, Count]:
        """Either side can be read as the short one. The inner loop is the one to be counted."""

        def merit(reading: tuple[int, Count]) -> tuple[int, ...]:
            short, (now, usual, _) = reading
            return is_new[short], bool(usual), max(usual or 0, now), now < (usual or 0)

        shorts = [int(each.left_out < 0) for each in shifts] or [0, 1]
        short, count = max(((each, self._count(at, each)) for each in shorts), key=merit)
        may_end = alignment.opens_round(self._calls[1][:at], self._calls[1 - short][at])
        may_end &= not self._is_same_batch(short, at)
        if is_new[short] and not shifts and not may_end:
            return 1 - short, Count(0, None, 0)  # so the new call is one too many
        return short, count

    def _row(self, side: int, at: int) -> Row:
        return self._job.rows(self._job.events[[int(self._pair[side].indexes[at])]])[0]

    def _ran_forward(self, side: int, at: int) -> bool:
        """By what came before the op, since one that has failed has lost its count."""
        own = self._pair[side]
        if not len(buckets := np.flatnonzero(own.is_bucket[:at])):
            return False
        last = self._row(side, int(buckets[-1]))
        passes = self._job.ranges(last).filter(pl.col("name").str.starts_with(FORWARD[0]))
        since = passes["start_ns"].is_between(last.launch_ns, self._row(side, at).launch_ns)
        return bool(since.any() or own.forward[at - 1] > own.forward[buckets[-1]])

    def _is_same_batch(self, side: int, at: int) -> bool:
        """Whether a side that has a loader called its last op's helper again without asking it.

        A loop over a loader ends by asking for one more batch, so this side is still in its loop.
        """
        if not at:
            return False
        before, row = self._row(side, at - 1), self._row(side, at)
        return self._job.has_asked_loader(before, row) is False and row.site == before.site

    def _side_with_odd_step(self, at: int, long: int) -> int | None:
        """The only side that has a step with an unusual count of the long side's call."""
        if not self._job.has_step_marks:
            return None
        odd = []
        for side, (own, calls) in enumerate(zip(self._pair, self._calls, strict=True)):
            steps = self._job.ops.step[own.indexes[calls == self._calls[long][at]]]
            # The first step may be a warm-up, and the last one may be cut short or have no end.
            counts = np.unique(steps, return_counts=True)[1][1:-1]
            if len(counts) < LEAST_STEPS:
                return None
            if np.ptp(counts):
                odd.append(side)
        return odd[0] if len(odd) == 1 else None

    def _sides(self, at: int) -> list[list[Row]]:
        """Every rank's op there. A rank that has neither side's call stays with its own side."""
        job, seq = self._job, self._pair[0].first_seq + at
        events = job.events.filter(sequence_key=pl.lit(self._sequence_key, pl.Int64), seq=seq)
        keys = job.call_keys["sized"].gather(events["call"]).to_list()
        mine, yours = (each.sized[at] for each in self._pair)
        sides: list[list[Row]] = [[], []]
        for row, key in zip(job.rows(events), keys, strict=True):
            is_ours = key == mine or (key != yours and row.rank in self._ours)
            sides[not is_ours].append(row)
        return sides

    def _count(self, at: int, short: int) -> Count:
        """Of the call that the other side made there."""
        looped, following = self._calls[1 - short][at], self._calls[short][at]
        opens = self._pair[short].opens_pass()
        return alignment.count_rounds(self._calls[short][:at][opens[:at]], looped, following)

    def _run_length(self, at: int, long: int, left_out: int | None) -> int:
        """How often the long side went on making that call."""
        calls, opens = self._calls[long][at:], self._pair[long].opens_pass()[at:]
        ends = np.flatnonzero(calls == self._calls[1 - long][at])
        end = left_out or ends.min(initial=len(calls))
        return max(int((opens & (calls == calls[0]))[:end].sum()), 1)

    def _changed(
        self,
        at: int,
        short: int,
        count: Count,
        is_new: list[bool],
        sides: list[list[Row]],
        *,
        goes_on: bool,
    ) -> int | None:
        """The side that left its own routine, if that can be told.

        With `goes_on`, the long side is known not to have left its loop.
        """
        if is_new.count(True) == 1:
            new = is_new.index(True)
            # Most ranks also reach something new when a loop ends as it should. But it has not
            # ended if they are in the middle of a round, or go on with it afterwards.
            history, routine = self._calls[1 - new][:at], self._calls[1 - new][at]
            is_added = new != short and (goes_on or not alignment.opens_round(history, routine))
            if is_added or len(sides[new]) <= len(sides[1 - new]):
                return new
        elif count.usual is not None and count.now <= count.usual:
            return short if count.now < count.usual else 1 - short
        elif count.rounds > 1:
            return None
        return short if len(sides[short]) < len(sides[1 - short]) else None

    def _swap(self, at: int, sides: list[list[Row]]) -> Desync:
        changed = [alignment.breaks_routine(own[: at + 1]) for own in self._calls]
        side = changed.index(True) if changed.count(True) == 1 else None
        return Desync("order", sides[0], sides[1], _ranks_of(sides, side))


def _ranks_of(sides: list[list[Row]], side: int | None) -> list[int]:
    """Of one side, or of both."""
    return sorted(row.rank for rows in (sides if side is None else [sides[side]]) for row in rows)


def _field_of_one_call(sides: list[list[Row]], *, fitted: bool) -> str:
    ours, theirs = sides[0][0], sides[1][0]
    if fitted and ours.site != theirs.site:
        return "site"
    return "op" if ours.op != theirs.op else "count"
