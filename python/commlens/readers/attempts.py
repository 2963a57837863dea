"""Chooses among the attempts of a job, where the input holds several runs or restarts."""

from collections.abc import Sequence
from datetime import datetime

from commlens.errors import InputError

CLOCK_SLACK_NS = 60_000_000_000  # how far the wall clocks of two hosts may differ
_LISTED = 5  # attempts; more would not fit on a line


def choose_attempt(began_unix_ns: Sequence[int], attempt: int | None, warnings: list[str]) -> int:
    """Returns the index of the attempt that was asked for, or else of the newest."""
    count = len(began_unix_ns)
    number = count if attempt is None else attempt
    if count == number == 1:
        return 0
    entries = [
        f"{index} at {datetime.fromtimestamp(unix_ns / 1e9):%Y-%m-%d %H:%M:%S}"
        for index, unix_ns in enumerate(began_unix_ns, start=1)
    ]
    listed = ", ".join(entries if count <= _LISTED else ["...", *entries[-_LISTED:]])
    if not 1 <= number <= count:
        raise InputError(f"there is no attempt {number}, only {listed}")
    warnings.append(
        f"This is attempt {number} of {count}. Choose another with --attempt N "
        f"(attempt=N in Python): {listed}"
    )
    return number - 1
