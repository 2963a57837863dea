"""Reads the records that commlens's own recorder writes, one for each process."""

from collections.abc import Sequence
from pathlib import Path

from commlens.readers.protocol import Candidate, Reader, Request
from commlens.record import layout
from commlens.tables.job import Tables


class RecordReader(Reader):
    """Takes any file with a record's suffix, so as to say what is wrong with a damaged one."""

    name = "commlens record"
    owns_directory = True

    def recognise(self, file: Candidate) -> bool:
        return layout.SUFFIX in file.path.suffixes or b"COMMLENS" in file.start[:16]

    def seeks_in(self, file: Candidate) -> bool:
        with file.path.open("rb", buffering=0) as opened:  # a plain one is used where it is
            return opened.read(len(layout.MAGIC)) != layout.MAGIC

    def read(self, paths: Sequence[Path], request: Request) -> Tables:
        from commlens.readers.records.reader import read_records

        return read_records(paths, request)
