"""Turns a job's logs into the tables of one attempt."""

from collections.abc import Sequence
from pathlib import Path

from commlens.errors import InputError, nothing_usable
from commlens.readers.files import naming
from commlens.readers.logs.parser import LogParser
from commlens.readers.logs.rows import tables_of
from commlens.readers.protocol import Request
from commlens.tables.job import Tables


def read_logs(paths: Sequence[Path], request: Request) -> Tables:
    warnings = request.warnings
    if request.attempt not in (None, 1):
        raise InputError("attempts can't be told apart in a log; cut out the one that you want")
    parser = LogParser()
    for path in paths:
        try:
            with naming(path):
                parser.read(path, request.tick)
        except InputError as error:
            warnings.append(str(error))
    log = parser.finish(warnings)
    if not (log.timeouts or log.counts or log.size_error or log.named_absent or log.cut_off):
        more = f", nor can {len(paths) - 1:,} more" * (len(paths) > 1)
        raise nothing_usable(
            [
                *warnings,
                f"{paths[0]} can't be used{more}: it is not a commlens record, a profiler trace or "
                "a Flight Recorder dump, and has no line of NCCL or Gloo about a timeout",
            ]
        )
    return tables_of(log, warnings)
