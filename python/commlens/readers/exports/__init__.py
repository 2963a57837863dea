"""Reads back the events that `commlens export` wrote as Parquet or JSON Lines."""

import re
from collections.abc import Sequence
from pathlib import Path

from commlens.readers.protocol import Candidate, Reader, Request, UnsupportedError
from commlens.tables.job import Tables

PARQUET_MAGIC = b"PAR1"
# An event is a flat object with this key, and a tool may have put the keys into any order. Traces
# and our other JSON have the key only in nested objects.
_EVENT = re.compile(rb'\{(?:"(?:[^"\\\n]|\\.)*"|[^"{\n])*?"group_id"\s*:')
_NOT_IN_LINES = re.compile(rb'(\[\s*\{|\{[ \r]*\n)[^{]*?"group_id"\s*:')  # a list, or indented


class ExportReader(Reader):
    """Also knows the exports that can't be read back, so that no other reader takes them."""

    name = "export"
    is_by_product = True

    def recognise(self, file: Candidate) -> bool:
        text = file.start.lstrip()
        if text.startswith(b"rank,op,"):
            raise UnsupportedError(
                "a CSV export can't be read back; export as Parquet or JSON Lines"
            )
        if text.startswith(b'{"writtenBy":"commlens"'):
            raise UnsupportedError("it is a timeline for Perfetto, which can't be read back")
        if _NOT_IN_LINES.match(text) and b'"launch_ns"' in text:
            raise UnsupportedError("it is an export, but must have one event on each line")
        find = _EVENT.search if file.name.endswith(".jsonl") else _EVENT.match
        return file.start.startswith(PARQUET_MAGIC) or bool(find(text))

    def seeks_in(self, file: Candidate) -> bool:
        return file.start.startswith(PARQUET_MAGIC)

    def read(self, paths: Sequence[Path], request: Request) -> Tables:
        from commlens.readers.exports.reader import read_exports

        return read_exports(paths, request)
