"""Plain text that is safe to print."""

import json
from collections.abc import Iterable, Sequence

from commlens.wording import plural, time_text

UPPER_BOUND_NOTE = "<= marks ops whose end was only seen later, as when the caller waited for it."
_MAX_CELL = 40  # characters, so that one long name leaves room for the other columns


def timed_text(seconds: float | None, *, upper_bound: bool) -> str:
    return ("<=" if upper_bound and seconds is not None else "") + time_text(seconds)


def printable(text: str) -> str:
    """Spells out control characters, so that a name from a record can't drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def printable_json(text: str) -> str:
    """The same for JSON, in whose strings alone such characters can stand."""
    if text.isascii() and "\x7f" not in text:
        return text
    unprintable = (char for char in set(text) if char > "~" and not char.isprintable())
    return text.translate({ord(char): json.dumps(char)[1:-1] for char in unprintable})


def warning_lines(warnings: Iterable[str]) -> list[str]:
    return [f"warning: {printable(warning)}" for warning in warnings]


def omitted_text(count: int, noun: str, *, holding: str = "") -> str:
    return f"... and {holding and f'{holding} in '}{plural(count, f'more {noun}')}; --json has all."


def columns_text(head: Sequence[str], rows: Sequence[Sequence[str]], *, left: int) -> str:
    """Aligns the first `left` columns to the left, and the others, the figures, to the right."""
    lines = [head, *([_shortened(printable(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in lines
    )


def _shortened(cell: str) -> str:
    return cell if len(cell) <= _MAX_CELL else cell[: _MAX_CELL - 3] + "..."
