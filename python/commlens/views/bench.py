"""What `bench` and `replay` measured, for the terminal."""

import itertools
import statistics
from collections.abc import Iterator

from commlens.tables.bench import Bench, Measurement
from commlens.views.text import columns_text, printable
from commlens.wording import plural, ranks_text, rate_text, size_text, time_text
from commlens.workloads.script import Replayed

_HEAD = [
    "size (B)",
    "count",
    "type",
    "redop",
    "root",
    "time (us)",
    "algbw (GB/s)",
    "busbw (GB/s)",
    "#wrong",
]
_LISTED = 8


def bench_text(bench: Bench) -> str:
    parts = ["\n".join(map(printable, _verdict(bench)))]
    fits = {fit.op: fit for fit in bench.fits}
    for op, results in itertools.groupby(bench.results, lambda each: each.op):
        title = op
        if fit := fits.get(op):
            slope = f" + size / {rate_text(fit.algbw_bytes_per_s)}" if fit.algbw_bytes_per_s else ""
            title += f": time = {time_text(fit.latency_s)}{slope}, off by up to {fit.max_error:.0%}"
        parts.append(
            f"{title}\n{columns_text(_HEAD, [_cells(bench, each) for each in results], left=0)}"
        )
    if bench.skew:
        rows = [
            [
                each.op,
                size_text(each.bytes),
                time_text(each.padded_s),
                time_text(each.grouped_s),
                f"{each.padded_s / each.grouped_s:.2f}",
                str(each.wrong),
            ]
            for each in bench.skew
        ]
        table = columns_text(
            ["op", "size", "padded", "grouped", "padded / grouped", "#wrong"], rows, left=1
        )
        parts.append(f"With one shard {bench.skew[0].ratio:g} times the others\n{table}")
    if bench.devices:
        slowest = sorted(bench.devices, key=lambda each: each.flop_per_s)[:_LISTED]
        rows = [[str(each.rank), each.host, f"{each.flop_per_s / 1e9:,.1f}"] for each in slowest]
        title = printable(f"The slowest ranks on {bench.devices[0].workload}")
        parts.append(f"{title}\n{columns_text(['rank', 'host', 'GFLOP/s'], rows, left=2)}")
    return "\n\n".join(parts)


def _verdict(bench: Bench) -> Iterator[str]:
    if bench.wrong:
        yield f"{plural(bench.wrong, 'element')} came out wrong."
    first = max(
        (each for each in bench.results if each.op == bench.results[0].op),
        key=lambda each: each.busbw_bytes_per_s,
    )
    yield (
        f"{first.op} on {plural(bench.world_size, 'rank')} and {bench.backend} reaches a bus "
        f"bandwidth of {rate_text(first.busbw_bytes_per_s)}, at {size_text(first.bytes)}."
    )
    if bench.pairs:
        usual = rate_text(statistics.median_high(pair.bytes_per_s for pair in bench.pairs))
        slow = sorted(
            (pair for pair in bench.pairs if pair.slow), key=lambda pair: pair.bytes_per_s
        )
        for pair in slow[:_LISTED]:
            yield (
                f"The link between ranks {pair.ranks[0]} and {pair.ranks[1]} is slow: "
                f"{rate_text(pair.bytes_per_s)}, and the median is {usual}."
            )
        if len(slow) > _LISTED:
            yield f"{plural(len(slow), 'link')} are slow in all."
        if not slow:
            yield f"No link stands out among {plural(len(bench.pairs), 'pair')}, at {usual}."
    if slow_ranks := [device.rank for device in bench.devices if device.slow]:
        yield f"Computing is slow on {ranks_text(slow_ranks)}."


def _cells(bench: Bench, each: Measurement) -> list[str]:
    return [
        str(each.bytes),
        str(each.count),
        bench.dtype,
        "sum" if "reduce" in each.op else "none",
        "0" if each.op == "broadcast" else "-1",
        f"{each.time_s * 1e6:.1f}",
        f"{each.algbw_bytes_per_s / 1e9:.3f}",
        f"{each.busbw_bytes_per_s / 1e9:.3f}",
        str(each.wrong),
    ]


def replay_text(result: Replayed) -> str:
    lines = [f"warning: {printable(warning)}" for warning in result.warnings]
    times = ", ".join(map(time_text, result.replay_s[:_LISTED])) + ", ..." * (
        len(result.replay_s) > _LISTED
    )
    lines.append(
        f"Replayed {plural(result.operations, 'operation')} on {plural(result.world_size, 'rank')} "
        f"and {result.backend}, {'with' if result.kept_gaps else 'without'} their gaps, in {times}."
    )
    recorded = (
        result.recorded_iteration_s and f" (recorded: {time_text(result.recorded_iteration_s)})"
    )
    lines.append(
        f"An iteration takes {time_text(result.iteration_s)}{recorded or ''}, at a bus "
        f"bandwidth of {rate_text(result.busbw_bytes_per_s)} per rank."
    )
    return "\n".join(lines)
