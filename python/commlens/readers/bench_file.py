"""Reads what `commlens bench --json` printed."""

from pathlib import Path

import msgspec

from commlens.errors import InputError
from commlens.readers.files import naming, whole_content
from commlens.tables.bench import SCHEMA, Bench


def read_bench(path: Path) -> Bench:
    with naming(path):
        try:
            bench = msgspec.json.decode(whole_content(path), type=Bench)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InputError(f"it is not the UTF-8 JSON of `commlens bench` ({error})") from error
        if bench.schema > SCHEMA:
            raise InputError(f"it has schema {bench.schema}; upgrade commlens")
    return bench
