"""Reads the dumps of torch's Flight Recorder, which hold each rank's latest collectives."""

import re
from collections.abc import Sequence
from pathlib import Path

from commlens.readers.protocol import Candidate, Reader, Request
from commlens.tables.job import Tables

_KEYS = re.compile(rb"pg_config|pg_status|collective_seq_id|profiling_name")
_OPENERS = (b"{", b"\x80")  # of JSON, and of a pickle


class DumpReader(Reader):
    """Takes a dump as JSON or as a pickle."""

    name = "Flight Recorder dump"

    def recognise(self, file: Candidate) -> bool:
        text = file.start.lstrip()
        return text.startswith(_OPENERS) and bool(_KEYS.search(text))

    def read(self, paths: Sequence[Path], request: Request) -> Tables:
        from commlens.readers.dumps.reader import read_dumps

        return read_dumps(paths, request)
