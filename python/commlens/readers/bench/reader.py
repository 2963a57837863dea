"""Reads a baseline: what `commlens bench --json` printed, or nccl-tests did."""

from pathlib import Path

import msgspec

from commlens.errors import InputError
from commlens.readers.bench import nccl_tests
from commlens.readers.files import naming, whole_content
from commlens.tables.bench import SCHEMA, Bench


def read_bench(path: Path) -> Bench:
    with naming(path):
        content = whole_content(path)
        if nccl_tests.HEAD.search(text := content.decode(errors="replace")):
            return nccl_tests.parse_nccl_tests(text, path.name)
        try:
            bench = msgspec.json.decode(content, type=Bench)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InputError(
                f"it is not the UTF-8 JSON of `commlens bench` ({error}), nor nccl-tests' output"
            ) from error
        if bench.schema > SCHEMA:
            raise InputError(f"it has schema {bench.schema}; upgrade commlens")
    return bench
