"""Infers the steps of a job from one rank's ops, where nothing else tells them.

An op that comes back regularly cuts the run into rounds. Layers, buckets and microbatches make
rounds that are shorter than a step, and logging, evaluation and checkpoints longer ones. So the
search starts from the shortest rounds, and moves to longer ones while those complete something.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from commlens.analysis.arrays import Flags, Floats, Groups, Integers, stable_order
from commlens.analysis.steps.rank_ops import RankOps

# Three rounds give two gaps to compare, and five leave room for a warm-up too.
_MIN_REPEATS, _SURE_REPEATS = 3, 5
_ALIKE = 0.7  # of the rounds and their ops, which allows an evaluation after every fourth step
_MAX_CANDIDATES = 200  # the rarest ops are tried, since a step runs its own only once
_MAX_NGRAM = 3  # ops in a row, which is enough to tell the turn of a pipeline's schedule
_CLEARLY_MORE = 1.5  # halfway between the same and twice as much
_LEAST_TIME_SHARE = 1 / 3  # of the rounds that cover most; start-up's ops cover far less
_LEAST_STEP_S = 0.005  # shorter rounds are hardly steps, if there are longer ones
_FEW_ROUNDS = 8  # up to which a long round is more often a step's start than a checkpoint


class Period(NamedTuple):
    """The steps that one rank's ops suggest."""

    lasts: Integers  # the ops that end a step
    sure: bool  # no other reading fits the ops about as well


def find_period(ops: RankOps) -> Period | None:
    """None if nothing repeats."""
    # Sizes tell DDP's buckets apart, but in some jobs they are new every time.
    tokens = (Groups.of(ops.kind, ops.bytes).ids, ops.kind)
    by_size, by_kind = (_candidates(ops, each) for each in tokens)
    longest_s = max((_covered_s(ops, each) for each in by_size + by_kind), default=0)
    for found in (by_size, by_kind):
        if found := [x for x in found if _covered_s(ops, x) >= _LEAST_TIME_SHARE * longest_s]:
            period = _longest_complete(ops, found)
            return period and period._replace(lasts=_of_any_size(ops, period.lasts, by_kind))
    return None


def _of_any_size(ops: RankOps, lasts: Integers, by_kind: list[Integers]) -> Integers:
    """A few rounds may run the same ops at other sizes, as a prefill does among decode steps."""
    if ops.is_bucket.any():
        return lasts
    fuller = (
        each
        for each in by_kind
        if len(each) < _CLEARLY_MORE * len(lasts) and np.isin(lasts, each).all()
    )
    return next(fuller, lasts)


def _candidates(ops: RankOps, tokens: Integers) -> list[Integers]:
    """The most frequent first. Where some rounds carry gradients, only those."""
    found = [each for ngrams in _ngrams(tokens) for each in _recurring(ops, ngrams)]
    for wanted in (ops.is_bucket, ops.trains):
        if wanted.any():
            counts = np.cumsum(wanted)
            found = [each for each in found if np.median(np.diff(counts[each])) >= 1] or found
    return sorted(found, key=lambda lasts: (-len(lasts), -lasts[-1]))


def _ngrams(tokens: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Each op alone, and with those that follow it: in a pipeline no one op is once a step."""
    ngrams = tokens
    for ahead in range(1, _MAX_NGRAM + 1):
        yield ngrams
        ngrams = Groups.of(ngrams, np.roll(tokens, -ahead)).ids


def _recurring(ops: RankOps, tokens: NDArray[Any]) -> Iterator[Integers]:
    """The ops that mostly come back after the same number of ops."""
    counts = np.bincount(tokens)
    order = stable_order(tokens)
    firsts = np.cumsum(counts) - counts
    frequent = np.flatnonzero(counts >= _MIN_REPEATS)
    for token in frequent[np.argsort(counts[frequent], kind="stable")][:_MAX_CANDIDATES]:
        lasts = order[firsts[token] : firsts[token] + counts[token]]
        alike = _alike_rounds(lasts)
        if alike.mean() < _ALIKE:
            continue
        # The other rounds may hold any number of foreign ops, as an evaluation's are.
        example = int(alike.argmax())
        own = np.zeros(ops.kind.max() + 1, np.bool_)
        own[ops.kind[lasts[example] : lasts[example + 1]]] = True
        counted = np.diff(np.cumsum(own[ops.kind] | ops.trains)[lasts])
        if counted[alike].sum() >= _ALIKE * counted.sum() or ops.is_bucket[lasts].all():
            yield lasts


def _alike_rounds(lasts: Integers) -> Flags:
    gaps = np.diff(lasts)
    usual = np.quantile(gaps, 0.5, method="lower")
    return np.asarray(np.abs(gaps - usual) <= (1 + usual // 10 if len(gaps) >= 5 else 0))


def _rounds_s(ops: RankOps, lasts: Integers) -> Floats:
    return np.diff(ops.begin_ns[lasts]) / 1e9


def _covered_s(ops: RankOps, lasts: Integers) -> float:
    """How long the rounds take in all, without the few longest."""
    rounds_s = _rounds_s(ops, lasts)
    usual_s = np.quantile(rounds_s, 0.99, method="lower")
    return float(rounds_s.clip(max=usual_s).sum()) if len(lasts) > 1 else 0


def _longest_complete(ops: RankOps, candidates: list[Integers]) -> Period | None:
    lasts, sure = candidates[0], True
    if (known := _by_model_size(ops, candidates)) is not None:
        lasts = known
    else:
        for rarer in candidates[1:]:
            if len(rarer) <= len(lasts) / _CLEARLY_MORE:
                lasts, settled = _choose(ops, lasts, rarer, by_time=False)
                sure &= settled
        if (longer := _before_long_rounds(ops, lasts)) is not None:
            lasts, settled = _choose(ops, lasts, longer, by_time=True)
            sure &= settled
    # What repeats only while the job starts up is not its step.
    covered_ns, rest_ns = (ops.begin_ns[end] - ops.begin_ns[lasts[0]] for end in (lasts[-1], -1))
    if covered_ns < rest_ns / 10:
        return None
    return Period(lasts, bool(sure and len(lasts) >= _SURE_REPEATS and covered_ns >= rest_ns / 2))


def _by_model_size(ops: RankOps, candidates: list[Integers]) -> Integers | None:
    """DDP broadcasts the model, and at first reduces it in one bucket. A step reduces as much."""
    buckets = np.flatnonzero(ops.is_bucket)
    if not ops.whole or len(buckets) < _MIN_REPEATS:
        return None
    sizes, broadcast_bytes = ops.bytes[buckets], (ops.bytes * ops.is_broadcast)[: buckets[0]].sum()
    if sizes[0] > sizes[1:].max():
        reduced = np.cumsum(sizes) % sizes[0] == 0
        if reduced.sum() >= max(sizes.sum() // sizes[0], _MIN_REPEATS):
            return _last_of_round(buckets[reduced], candidates)
    per_round_bytes = np.median(np.diff(np.cumsum(ops.bytes * ops.is_bucket)[candidates[0]]))
    return candidates[0] if 0 < broadcast_bytes < _CLEARLY_MORE * per_round_bytes else None


def _last_of_round(lasts: Integers, candidates: list[Integers]) -> Integers:
    """An op that follows the buckets in each step, such as the loss's, is its true end."""
    alike = (each for each in candidates if len(each) == len(lasts) and (each >= lasts).all())
    return next(alike, lasts)


def _before_long_rounds(ops: RankOps, lasts: Integers) -> Integers | None:
    """Where the ops are all alike, only the rank's own work between them can show a step."""
    gaps_ns = np.append(0, ops.begin_ns[1:] - np.maximum.accumulate(ops.end_ns)[:-1]).clip(0)
    work_s = np.maximum(np.diff(np.cumsum(gaps_ns)[lasts]) / 1e9, 1e-5)
    short_s = np.quantile(work_s, 0.25)
    for times in _CLEARLY_MORE * 2.0 ** np.arange(12):
        long = np.flatnonzero(work_s > times * short_s)
        if len(long) < _MIN_REPEATS:
            break
        gaps = np.diff(long)
        usual = int(np.quantile(gaps, 0.5, method="lower"))
        if usual > 1 and usual * (gaps == usual).sum() >= _ALIKE * (len(work_s) - 2 * usual):
            follows = gaps == usual
            long = long[np.append(follows, False) | np.append(False, follows)]
            return lasts.take(np.append(long, min(long[-1] + usual, len(work_s))))
    return None


def _choose(ops: RankOps, lasts: Integers, rarer: Integers, *, by_time: bool) -> Period:
    """Between some rounds and longer ones, which begin or end in the rounds that are `marked`."""
    marked = np.diff(np.searchsorted(rarer, lasts, side="left" if by_time else "right")) > 0
    if marked.all() or not marked.any():
        return Period(lasts, True)

    def clearly_more(values: NDArray[Any]) -> bool:
        return bool(np.median(values[marked]) > _CLEARLY_MORE * np.median(values[~marked]))

    def moved(wanted: Flags) -> Floats:
        return np.diff(np.cumsum(ops.bytes * wanted, dtype=np.float64)[lasts])

    has_buckets = bool(np.median(moved(ops.is_bucket)))
    gradients = ops.is_bucket if has_buckets else ops.trains | ~ops.trains.any()
    if clearly_more(moved(gradients)):
        return Period(rarer, True)
    if has_buckets and (ops.begin_ns[lasts[1:]] < ops.end_ns[lasts[:-1]]).mean() > 0.1:
        return Period(rarer, True)  # a step's buckets overlap, and two steps' don't
    rounds_s = _rounds_s(ops, lasts)
    if not by_time and not clearly_more(rounds_s):
        return Period(lasts, True)
    if np.median(rounds_s[~marked]) < _LEAST_STEP_S:
        return Period(rarer, bool(rounds_s[marked].sum() > rounds_s[~marked].sum()))
    one_bucket = has_buckets and np.median(np.diff(lasts)) == 1
    few = len(lasts) <= _FEW_ROUNDS * len(rarer) and (one_bucket or not by_time)
    return Period(rarer if few else lasts, False)
