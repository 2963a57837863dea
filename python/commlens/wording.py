"""Figures and names as people read them."""

import itertools
from collections.abc import Iterable

_LISTED_RUNS = 8


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_text(size_bytes: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size_bytes >= 1024**power:
            return f"{_three_digits(size_bytes / 1024**power)} {unit}"
    return f"{size_bytes} B"


def time_text(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for scale, unit in ((1, "s"), (1e-3, "ms")):
        if seconds >= scale * 0.9995:
            return f"{_three_digits(seconds / scale)} {unit}"
    return f"{_three_digits(seconds / 1e-6)} us"


def ranks_text(ranks: Iterable[int]) -> str:
    """As in "rank 3" or "ranks 0-2, 5". Takes them in ascending order."""
    runs = [
        [rank for _, rank in run]
        for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])
    ]
    return runs_text([range(run[0], run[-1] + 1) for run in runs])


def runs_text(runs: list[range]) -> str:
    parts = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    unlisted = sum(map(len, runs[_LISTED_RUNS:]))
    noun = "rank" if sum(map(len, runs)) == 1 else "ranks"
    more = f" and {unlisted:,} more" if unlisted else ""
    return f"{noun} {', '.join(parts[:_LISTED_RUNS])}{more}"


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"
