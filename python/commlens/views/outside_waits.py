"""The lines under a rank's stack that say what it waits for outside its own process."""

from collections.abc import Iterator, Sequence

from commlens.analysis.hangs.findings import AwaitedProcess, OutsideWait
from commlens.wording import ranks_text, time_text

# How many of each are shown, so that a finding fits on a screen. The JSON has them all.
_WAITS, _PROCESSES, _FRAMES = 2, 3, 8


def outside_wait_lines(waits: Sequence[OutsideWait], *, whole: bool) -> Iterator[str]:
    """Takes the waits of ranks that have the same stack."""
    for wait in waits if whole else waits[:_WAITS]:
        yield wait.message
        # Where a rank is, is told by the rest of the diagnosis.
        others = [each for each in wait.processes if each.rank is None]
        for process in others if whole else others[:_PROCESSES]:
            yield from (f"  {line}" for line in _process_lines(process, whole=whole))
        if not whole and len(others) > _PROCESSES:
            yield f"  ... and {len(others) - _PROCESSES:,} more; --stacks shows all."
    if not whole and (rest := [wait.rank for wait in waits[_WAITS:]]):
        yield f"... and those of {ranks_text(rest)}; --stacks shows all."


def _process_lines(process: AwaitedProcess, *, whole: bool) -> Iterator[str]:
    age = f", for {time_text(process.for_s)}" if process.for_s and process.state != "zombie" else ""
    yield f"{process.message}{age}{' in' * bool(process.outline)}"
    frames = process.outline if whole else process.outline[:_FRAMES]
    yield from (f"  {frame}" for frame in frames)
    if len(frames) < len(process.outline):
        yield "  ..."
