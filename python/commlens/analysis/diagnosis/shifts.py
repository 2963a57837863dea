"""Finds the op that a rank left out, when only the lines of its later ops give it away.

Ranks of a healthy job may call one collective from different lines. So lines count only where the
rank's ops, from there up to the trouble, are another rank's moved by a few places.
"""

import polars as pl

from commlens.analysis.diagnosis.job import Job, Row

_SHIFTS = (1, -1, 2, -2, 3, -3, 4, -4)
_WITNESSES = 3


def find_shift(job: Job, rank: int, others: list[Row]) -> tuple[list[Row], int] | None:
    """The first op whose lines differ, and by how many ops `rank` is ahead from there on.

    `others` are in a collective that `rank` got wrong or lacks.
    """
    lane, seq = others[0].lane, others[0].seq or 0
    ours = _calls_by_seq(job, rank, lane)
    for witness in others[-_WITNESSES:]:
        theirs = _calls_by_seq(job, witness.rank, lane)
        for shift in _SHIFTS:
            if (first := _start_of_shift(ours, theirs, seq, shift)) is not None:
                return job.rows(job.events.filter(lane=pl.lit(lane, pl.Int64), seq=first)), shift
    return None


def _calls_by_seq(job: Job, rank: int, lane: int) -> dict[int, int]:
    names = ["site", "op", "bytes", "dtype", "root"]
    calls = job.history(rank, pl.col("lane") == pl.lit(lane, pl.Int64), names=["seq", *names])
    return dict(calls.drop_nulls(["seq", "site"]).select("seq", pl.struct(names).hash()).rows())


def _start_of_shift(
    ours: dict[int, int], theirs: dict[int, int], trouble: int, shift: int
) -> int | None:
    if trouble in ours and ours[trouble] != theirs.get(trouble + shift, ours[trouble]):
        return None
    if trouble not in ours and shift < 0:  # a rank with ops to spare would not lack this one
        return None
    seq, first, proofs = trouble - 1, None, 0
    while seq in ours and ours[seq] == theirs.get(seq + shift, ours[seq] if seq + shift > 0 else 0):
        if ours[seq] != theirs.get(seq):
            first, proofs = seq, proofs + (seq + shift in theirs)
        seq -= 1
    # The ops that it ran in excess come before the stretch that repeats theirs.
    for _ in range(-shift if first or trouble in ours else 0):
        if seq in ours and seq in theirs and ours[seq] != theirs[seq]:
            first, proofs, seq = seq, proofs + 1, seq - 1
    agreed_before = seq == 0 or (seq in ours and ours[seq] == theirs.get(seq))
    return first if proofs and agreed_before and first in theirs else None
