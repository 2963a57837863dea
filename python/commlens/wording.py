"""Figures and names as people read them."""

import itertools
import signal
from collections.abc import Iterable, Sequence

_LISTED_RUNS, _LISTED_HOSTS = 8, 4  # more would not fit on a line, and are counted


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_text(size_bytes: int | None) -> str:
    if size_bytes is None:
        return "-"
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size_bytes >= 1024**power:
            return f"{_three_digits(size_bytes / 1024**power)} {unit}"
    return f"{size_bytes} B"


def time_text(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 0.05e-6:
        return "0"
    for scale, unit in ((1, "s"), (1e-3, "ms")):
        if seconds >= scale * 0.9995:
            return f"{_three_digits(seconds / scale)} {unit}"
    return f"{_three_digits(seconds / 1e-6)} us"


def rate_text(bytes_per_s: float | None) -> str:
    if bytes_per_s is None:
        return "-"
    for scale, unit in ((1e9, "GB/s"), (1e6, "MB/s")):
        if bytes_per_s >= scale:
            return f"{_three_digits(bytes_per_s / scale)} {unit}"
    return f"{_three_digits(bytes_per_s / 1e3)} kB/s"


def share_text(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def group_text(label: str | None, size: int | None) -> str:
    return f"{label or '-'} ({size or '?'})"


def signal_text(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def ranks_text(ranks: Iterable[int]) -> str:
    return numbers_text("rank", ranks)


def numbers_text(noun: str, numbers: Iterable[int]) -> str:
    """As in "rank 3" or "steps 0-2, 5". Takes them in ascending order."""
    runs = [
        [number for _, number in run]
        for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    return runs_text(noun, [range(run[0], run[-1] + 1) for run in runs])


def runs_text(noun: str, runs: list[range]) -> str:
    parts = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    unlisted = sum(map(len, runs[_LISTED_RUNS:]))
    more = f" and {unlisted:,} more" if unlisted else ""
    return (
        f"{noun}{'' if sum(map(len, runs)) == 1 else 's'} {', '.join(parts[:_LISTED_RUNS])}{more}"
    )


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def hosts_text(hosts: Sequence[str]) -> str:
    more = f" and {len(hosts) - _LISTED_HOSTS:,} more" if len(hosts) > _LISTED_HOSTS else ""
    return ", ".join(hosts[:_LISTED_HOSTS]) + more


def split_host(host: str) -> tuple[str, str]:
    """The pod and the node of a host "pod@node". Without COMMLENS_NODE the second is empty."""
    pod, _, node = host.partition("@")
    return pod, node
