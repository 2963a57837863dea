"""When a benchmark fails: only if a target is missed over the whole interval of its figure."""

import sys
from collections.abc import Callable, Mapping

_RUNS = 3


def require(met: Mapping[str, bool]) -> None:
    """Takes each target by name, and whether any of its interval meets it."""
    if missed := [name for name, is_met in met.items() if not is_met]:
        sys.exit(f"missed: {'; '.join(missed)}")


def require_in_some_run(run: Callable[[], Mapping[str, bool]]) -> None:
    """For figures whose interval is the range of three runs. It stops once all have been met."""
    met = dict(run())
    for _ in range(_RUNS - 1):
        if not all(met.values()):
            met = {name: met[name] or is_met for name, is_met in run().items()}
    require(met)


def highest_share(right: int, count: int) -> float:
    """The upper end of Wilson's 95% interval."""
    share, spread = right / count, 1.96**2 / count
    reach = (spread * share * (1 - share) + spread**2 / 4) ** 0.5
    return (share + spread / 2 + reach) / (1 + spread)
