"""`commlens bench`, which measures the bandwidth and compute that the cluster can deliver."""

import json
import math
import re
from pathlib import Path
from typing import Annotated

import typer

from commlens.commands.options import AsJson, Backend, Nproc
from commlens.errors import InputError
from commlens.workloads.options import DTYPES, OPS, BenchOptions

_MOST_RANKS_PAIRED = 64  # by default; with more ranks the rounds of --pairs take long


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d*)?) ?([kmgt]?)(?:i?b)?", str(text).strip().lower())
    size = found and int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))
    if not size:
        raise typer.BadParameter(f"{text} is not a size such as 4096, 64K or 16M")
    return size


def bench(
    nproc: Nproc = None,
    backend: Backend = None,
    ops: Annotated[
        str, typer.Option(metavar="OP,...", help=f"Which ops to time, of {', '.join(OPS)}.")
    ] = "all",
    min_bytes: Annotated[
        int,
        typer.Option("--min-bytes", "-b", parser=_size, metavar="SIZE", help="The smallest size."),
    ] = 1024,
    max_bytes: Annotated[
        int | None,
        typer.Option(
            "--max-bytes",
            "-e",
            parser=_size,
            metavar="SIZE",
            help="The largest size. Default: 64M.",
        ),
    ] = None,
    factor: Annotated[
        int, typer.Option("--factor", "-f", metavar="N", min=2, help="The factor between sizes.")
    ] = 4,
    dtype: Annotated[
        str,
        typer.Option(
            metavar="NAME", autocompletion=lambda: list(DTYPES), help=f"One of {', '.join(DTYPES)}."
        ),
    ] = "float32",
    warmup: Annotated[
        int, typer.Option("--warmup", "-w", metavar="N", min=0, help="Untimed runs of each op.")
    ] = 3,
    repeats: Annotated[
        int, typer.Option("--repeats", "-n", metavar="N", min=1, help="Timed runs of each op.")
    ] = 15,
    skew: Annotated[
        bool, typer.Option("--skew", help="Compare padded and per-rank ops on uneven shards.")
    ] = False,
    skew_ratio: Annotated[
        float,
        typer.Option(
            metavar="RATIO", min=1, max=1_000_000, help="The largest shard, against the others."
        ),
    ] = 4,
    pairs: Annotated[
        bool | None,
        typer.Option(
            help=f"Look for a slow host or link. Default: from 3 to {_MOST_RANKS_PAIRED} ranks."
        ),
    ] = None,
    flops: Annotated[bool, typer.Option(help="Look for a slow GPU or CPU, by its FLOP/s.")] = True,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:FUNCTION",
            help="Time this model; the function returns it and its input.",
        ),
    ] = None,
    as_json: AsJson = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Also write the JSON here."),
    ] = None,
) -> None:
    """Measure the cluster's bandwidth and compute. Exits with 1 if a result is wrong."""
    from commlens.commands.output import writing
    from commlens.views.bench import bench_text
    from commlens.workloads.launch import launcher_place, run_ranks

    chosen = list(OPS if ops == "all" else dict.fromkeys(re.split(r"[, ]+", ops.strip(", "))))
    if unknown := [op for op in chosen if op not in OPS]:
        raise InputError(f"--ops has {unknown[0]}, which is not one of {', '.join(OPS)}")
    if dtype not in DTYPES:
        raise InputError(f"--dtype {dtype} is not one of {', '.join(DTYPES)}")
    brief, max_bytes = bool(pairs) and max_bytes is None, max_bytes or 2**26
    if min_bytes > max_bytes:
        raise InputError("--min-bytes is above --max-bytes")
    if math.isnan(skew_ratio):
        raise InputError("--skew-ratio is not a number")
    place = launcher_place(nproc)
    if (size := place.size if place else nproc or 0) < 2:
        raise InputError("bench needs two ranks or more: give --nproc N, or use torchrun or mpirun")
    sizes = [min_bytes]
    while sizes[-1] * factor <= max_bytes:
        sizes.append(sizes[-1] * factor)
    paired = 3 <= size <= _MOST_RANKS_PAIRED if pairs is None else pairs
    options = BenchOptions(
        chosen,
        sizes,
        dtype,
        warmup,
        repeats,
        skew_ratio if skew else None,
        paired,
        flops,
        model,
        brief,
    )
    if result := run_ranks("commlens.workloads.bench", lambda _: options, place, size, backend):
        print(json.dumps(result.to_dict()) if as_json else bench_text(result))
        if output:
            with writing(output, []) as file:
                file.write(json.dumps(result.to_dict()).encode())
        raise typer.Exit(int(result.wrong > 0))
