"""Turns a job's logs and RAS output into tables that hold no events, and one `Log`."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from commlens.errors import InputError, nothing_usable
from commlens.readers import common
from commlens.readers.files import naming
from commlens.readers.logs.lines import LogScanner
from commlens.readers.logs.nccl_debug import NcclDebugParser
from commlens.readers.logs.parser import LogParser
from commlens.readers.logs.transports import about_transports
from commlens.readers.progress import Tick
from commlens.readers.protocol import Candidate, Request
from commlens.readers.ras import is_ras_output
from commlens.readers.ras.reader import read_ras
from commlens.tables.job import Tables
from commlens.tables.store import FrameStore
from commlens.wording import plural


def read_logs(paths: Sequence[Path], request: Request) -> Tables:
    warnings = request.warnings
    if request.attempt not in (None, 1):
        raise InputError("attempts can't be told apart in a log; cut out the one that you want")
    parser, statuses = LogParser(), []
    for path in paths:
        try:
            with naming(path):
                if is_ras_output(Candidate(path, is_named=True).start):
                    statuses += read_ras(path)
                parser.read(path, request.tick)
        except InputError as error:
            warnings.append(str(error))
    some_are_unread = bool(warnings)
    log = parser.finish(warnings)
    log.ras, log.has_gaps = statuses, log.has_gaps or some_are_unread
    if not (log.shows_a_failure or log.network.hosts or log.ras):
        more = f", nor can {len(paths) - 1:,} more" * (len(paths) > 1)
        unknown = (
            f"{paths[0]} can't be used{more}: it is not a commlens record, a profiler trace, a "
            "Flight Recorder dump or RAS output, has no line of NCCL or Gloo about a timeout, and "
            "none from NCCL_DEBUG=INFO"
        )
        is_explained = len(paths) == 1 and any(str(paths[0]) in each for each in warnings)
        raise nothing_usable([*warnings, *[unknown] * (not is_explained)])
    launches, calls = common.frames_of({})
    return Tables(
        store=FrameStore(launches, []),
        calls=calls,
        processes=(),
        world_size=log.world_size,
        members={},
        warnings=(*warnings, *about_transports(log.network)),
        log=log,
    )


def add_network(tables: Tables, files: Sequence[Candidate], tick: Tick) -> Tables:
    """A log that merely lies beside the input is read only if NCCL's lines come at its start."""
    parser, warnings = NcclDebugParser(), list(tables.warnings)
    scanner, used, left_out = LogScanner([parser.handlers]), [], []
    for file in files:
        matched = scanner.matched
        with contextlib.suppress(InputError), naming(file.path):
            if file.is_named or b"NCCL INFO" in file.start:
                scanner.scan(file.path, tick)
        if scanner.matched > matched:
            used.append(file.path.name)
        elif file.is_named:
            left_out.append(file.path)
    if left_out:
        warnings.append(
            f"{plural(len(left_out), 'log')} left out, such as {left_out[0]}, for want of lines "
            "from NCCL_DEBUG=INFO: name those files alone to read them instead"
        )
    network = parser.finish()
    source = f"{''.join(used[:1])}{' and other logs' * (len(used) > 1)}"
    warnings += [f"{text} (from {source})" for text in about_transports(network)]
    hosts = network.rank_hosts if network.size == tables.world_size else {}
    processes = tuple(
        dataclasses.replace(each, host=each.host or hosts.get(each.rank, ""))
        for each in tables.processes
    )
    return dataclasses.replace(tables, warnings=tuple(warnings), processes=processes)
