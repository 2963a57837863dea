"""Reads a file of RAS output, which may hold the answers to several queries."""

from pathlib import Path

from commlens.errors import InputError
from commlens.readers.files import check_containers, whole_content
from commlens.readers.ras.json_status import parse_json
from commlens.readers.ras.text_status import parse_text
from commlens.readers.terminal_text import decoded, plain
from commlens.tables.ras import RasStatus

MOST_RANKS = 2**20  # ranks are listed, so a garbled size must not make millions of them


def read_ras(path: Path) -> list[RasStatus]:
    data = whole_content(path)
    check_containers(data, b"[{")
    text = plain(decoded(data))
    statuses = parse_json(text) if '"communicators_count"' in text else parse_text(text)
    sizes = (each.size or 0 for status in statuses for each in status.communicators)
    if max([*sizes, *(status.gpus for status in statuses)], default=0) > MOST_RANKS:
        raise InputError(f"it has a rank past the limit of {MOST_RANKS:,}")
    return statuses
