"""Reads what a job printed: the lines of torch's watchdogs, of Gloo, of NCCL and of launchers.

`lines` finds those lines, a parser for each program makes `facts` of them, and `parser` puts
the facts together. The output of NCCL's RAS client is read along with them.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from commlens.readers.progress import Tick
from commlens.readers.protocol import Candidate, Reader, Request
from commlens.readers.ras import is_ras_output
from commlens.tables.job import Tables

_NAME = re.compile(r"\.(log|out|err|txt|std(out|err)|[oe]\d+)(\.\d+)?$|^std(out|err)")


class LogReader(Reader):
    """Any text can be a log, so this takes a file by its name, or because the user named it."""

    name = "log"
    is_by_product = True

    def recognise(self, file: Candidate) -> bool:
        return file.is_named or bool(_NAME.search(file.name)) or is_ras_output(file.start)

    def read(self, paths: Sequence[Path], request: Request) -> Tables:
        from commlens.readers.logs.reader import read_logs

        return read_logs(paths, request)

    def add_to(self, tables: Tables, files: Sequence[Candidate], tick: Tick) -> Tables:
        """Adds what NCCL's lines say to the tables of a job's records, traces or dumps."""
        if not files:
            return tables
        from commlens.readers.logs.reader import add_network

        return add_network(tables, files, tick)
