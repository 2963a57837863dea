"""When a benchmark fails: if the median of its runs misses a target."""

import sys
from collections.abc import Callable, Mapping


def require(met: Mapping[str, bool]) -> None:
    """Takes each target by name, and whether it is met."""
    if missed := [name for name, is_met in met.items() if not is_met]:
        sys.exit(f"missed: {'; '.join(missed)}")


def require_in_median_run(run: Callable[[], Mapping[str, bool]]) -> None:
    """The median of three runs meets a target if two do, so a third is only made to break a tie."""
    runs = [run(), run()]
    if runs[0] != runs[1]:
        runs.append(run())
    names = dict.fromkeys(name for each in runs for name in each)
    require({name: sum(each.get(name, False) for each in runs) >= 2 for name in names})
