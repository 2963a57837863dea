"""Reads the JSON that a program of nccl-tests writes with `-J`."""

import re
from pathlib import PurePosixPath

import msgspec

from commlens.errors import InputError
from commlens.readers.bench.results import Program, Result
from commlens.record.fields import Int64, Size

KEYS = re.compile(rb'"(nccl_version|out_of_place)"\s*:')
_RESOLUTION = 1e-6  # GB/s, as six decimals are printed


class _Figures(msgspec.Struct):
    alg_bw: float
    bus_bw: float
    time: float | None = None  # `-C 1` writes `cpu_time` in its place
    nwrong: float | None = None


class _Row(msgspec.Struct):
    size: Int64
    count: Int64
    type: str
    redop: str = "none"
    root: str | int = -1
    out_of_place: _Figures | None = None


class _Process(msgspec.Struct):
    rank: int = 0
    group: int = 0


class _Config(msgspec.Struct):
    nthreads: Size
    ngpus: Size  # of each thread
    devices: list[_Process]  # only the first of each process


class _Document(msgspec.Struct):
    config: _Config
    results: list[_Row]
    args: list[str] = []


def program_in_json(content: bytes | bytearray) -> Program:
    try:
        document = msgspec.json.decode(content, type=_Document, strict=False)  # NaN is "nan"
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"it is nccl-tests' JSON, but truncated or damaged ({error})") from error
    config = document.config
    first = min(config.devices, key=lambda each: each.rank, default=_Process())
    processes = sum(each.group == first.group for each in config.devices)
    results = [
        Result(
            size_bytes=row.size,
            elements=row.count,
            dtype=row.type,
            reduces=row.redop not in ("", "none"),
            has_root=str(row.root).strip() != "-1",
            time_us=figures.time,
            algbw=figures.alg_bw,
            busbw=figures.bus_bw,
            wrong=figures.nwrong or 0,
        )
        for row in document.results
        if (figures := row.out_of_place)
    ]
    return Program(
        name=PurePosixPath(document.args[0]).name if document.args else None,
        ranks=processes * config.nthreads * config.ngpus,
        place="its results",
        resolution=_RESOLUTION,
        results=[each for each in results if each.is_sound],
    )
