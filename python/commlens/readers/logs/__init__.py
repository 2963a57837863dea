"""Reads what a job printed when it timed out: the lines of NCCL's watchdog, Gloo and torchrun."""

import re
from collections.abc import Sequence
from pathlib import Path

from commlens.readers.protocol import Candidate, Reader, Request
from commlens.tables.job import Tables

_NAME = re.compile(r"\.(log|out|err|txt|std(out|err)|[oe]\d+)(\.\d+)?$|^std(out|err)")


class LogReader(Reader):
    """Any text can be a log, so this takes a file by its name, or because the user named it."""

    name = "log"
    is_by_product = True

    def recognise(self, file: Candidate) -> bool:
        return file.is_named or bool(_NAME.search(file.name))

    def read(self, paths: Sequence[Path], request: Request) -> Tables:
        from commlens.readers.logs.reader import read_logs

        return read_logs(paths, request)
