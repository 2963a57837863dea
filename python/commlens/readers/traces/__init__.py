"""Reads the Chrome traces that torch.profiler writes, with or without commlens's rows."""

import re
from collections.abc import Sequence
from pathlib import Path

from commlens.readers.protocol import Candidate, Reader, Request
from commlens.tables.job import Tables

_KEYS = re.compile(rb'"(traceEvents|schemaVersion|distributedInfo|deviceProperties)"\s*:')


class TraceReader(Reader):
    """Takes both forms of a Chrome trace: an object with its events, and a bare list of them."""

    name = "profiler trace"

    def recognise(self, file: Candidate) -> bool:
        text = file.start.lstrip()
        if text.startswith(b"{"):
            return bool(_KEYS.search(text))
        if file.name.endswith(".json") and b'"traceEvents"' in text:
            return True  # so that reading it says what is wrong with its start
        return bool(re.match(rb"\[\s*\{", text)) and b'"ph"' in text

    def read(self, paths: Sequence[Path], request: Request) -> Tables:
        from commlens.readers.traces.reader import read_traces

        return read_traces(paths, request)
