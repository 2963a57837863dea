"""Reads a baseline: what `commlens bench --json` printed, or nccl-tests did."""

import dataclasses
from pathlib import Path

import msgspec

from commlens.errors import InputError
from commlens.readers.bench import nccl_tests, nccl_tests_json
from commlens.readers.bench.results import bench_of
from commlens.readers.common import keyword_of
from commlens.readers.files import check_containers, naming, whole_content
from commlens.tables.bench import SCHEMA, Bench


def read_bench(path: Path) -> Bench:
    with naming(path):
        content = whole_content(path)
        if nccl_tests.HEAD.search(text := content.decode(errors="replace")):
            return bench_of(nccl_tests.programs_in_text(text), path.name)
        check_containers(content, b"[{")
        if nccl_tests_json.KEYS.search(content):
            return bench_of([nccl_tests_json.program_in_json(content)], path.name)
        try:
            bench = msgspec.json.decode(content, type=Bench, strict=False)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InputError(
                f"it is not the UTF-8 JSON of `commlens bench` ({error}), nor nccl-tests' output"
            ) from error
        if bench.schema > SCHEMA:
            raise InputError(f"it has schema {bench.schema}; upgrade commlens")
    results = (dataclasses.replace(each, op=keyword_of(each.op)) for each in bench.results)
    return dataclasses.replace(bench, backend=keyword_of(bench.backend), results=tuple(results))
