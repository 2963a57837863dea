"""Turns a job's logs into the tables of one attempt."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from commlens.errors import InputError, nothing_usable
from commlens.readers.files import naming
from commlens.readers.logs.parser import LogParser
from commlens.readers.protocol import Request
from commlens.tables.job import Tables
from commlens.tables.schemas import CALL_SCHEMA, LAUNCH_SCHEMA
from commlens.tables.store import FrameStore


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
    store, calls = (
        FrameStore(pl.DataFrame(schema=LAUNCH_SCHEMA), []),
        pl.DataFrame(schema=CALL_SCHEMA),
    )
    return Tables(store, calls, (), log.world_size, {}, tuple(warnings), log=log)
