"""Knows the formats that people take for commlens's input, so as to say what to give instead."""

import re
from typing import NamedTuple

from commlens.readers.protocol import Candidate, UnsupportedError

_PROFILE = "give torch.profiler's traces instead, or record the job with `commlens run`"
_UNPACK = "unpack it first, or use tar, zip, gzip, bzip2, xz or zstd"


class _Format(NamedTuple):
    """A format, which a file has if it has one of the suffixes or its start fits the pattern."""

    name: str
    suffixes: tuple[str, ...]
    start: bytes | None
    instead: str


_FORMATS = (
    _Format(
        "an Nsight Systems report",
        (".nsys-rep", ".qdrep", ".qdstrm"),
        rb"NVIDIA Tegra Profiler Report",
        _PROFILE,
    ),
    _Format(
        "the SQLite export of an Nsight Systems report",
        (),
        rb"SQLite format 3\0.*(StringIds|CUPTI_ACTIVITY_KIND)",
        _PROFILE,
    ),
    _Format("an Nsight Compute report", (".ncu-rep",), rb"NVR\0", _PROFILE),
    _Format(
        "a PyTorch execution trace (Chakra)",
        (".et",),
        rb'\s*\{(?=[^\[]*"schema"\s*:\s*"\d)[^\[]*"nodes"\s*:\s*\[',
        "it has no times, so give the traces of torch.profiler's export_chrome_trace instead",
    ),
    _Format(
        "the output of NCCL Inspector",
        (),
        rb'\s*\{\s*"header"\s*:.*"(inspector_output_format_version|coll_perf)"'
        rb"|(#[^\n]*\n)*nccl_(algorithm_bandwidth|bus_bandwidth|collective_exec_time)",
        "record the job with `commlens run --nccl-plugin` instead, which also times NCCL's kernels",
    ),
    _Format("a Perfetto trace", (".pftrace", ".perfetto-trace"), None, _PROFILE),
    _Format("an XLA profile", (".xplane.pb",), None, _PROFILE),
    _Format("a 7-Zip archive", (), rb"7z\xbc\xaf\x27\x1c", _UNPACK),
    _Format("a RAR archive", (), rb"Rar!\x1a\x07", _UNPACK),
    _Format("compressed with LZ4", (), rb"\x04\x22\x4d\x18", _UNPACK),
    _Format(
        "a Git LFS pointer",
        (),
        rb"version https://git-lfs",
        "fetch the file itself with `git lfs pull`",
    ),
)


def refuse_unsupported(file: Candidate) -> None:
    """Raises `UnsupportedError` if the file is of one of these formats."""
    for each in _FORMATS:
        if file.name.endswith(each.suffixes) or (
            each.start and re.match(each.start, file.start, re.DOTALL)
        ):
            raise UnsupportedError(
                f"it is {each.name}, which commlens doesn't read; {each.instead}"
            )
