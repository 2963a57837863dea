"""What `bench` and `replay` measured, for the terminal."""

import itertools
import statistics
from collections.abc import Iterator

from commlens.tables.bench import Bench, Measurement, Network, Pair
from commlens.views.text import columns_text, omitted_text, printable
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
_LISTED = 8  # so that the results stay on one screen


def bench_text(bench: Bench) -> str:
    parts = ["\n".join(map(printable, _verdict(bench)))]
    if bench.network:
        parts.append(_matrix_text(bench.network))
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
    if bench.network:
        yield from _about_hosts(bench.network)
    if bench.pairs:
        yield from _about_pairs(bench)
    if slow_ranks := [device.rank for device in bench.devices if device.slow]:
        yield f"Computing is slow on {ranks_text(slow_ranks)}."


def _about_hosts(network: Network) -> Iterator[str]:
    usual, index = rate_text(network.usual_bytes_per_s), network.hosts.index
    for host in network.slow_hosts[:_LISTED]:
        rate = statistics.median(filter(None, network.bytes_per_s[index(host)]))
        yield f"{host} is slow: {rate_text(rate)} with every other host, where they reach {usual}."
    for one, other in network.slow_links[:_LISTED]:
        rate_there = rate_text(network.bytes_per_s[index(one)][index(other)])
        yield f"The link between {one} and {other} is slow: {rate_there}, against {usual}."
    if max(len(network.slow_hosts), len(network.slow_links)) > _LISTED:
        hosts, links = (
            plural(len(network.slow_hosts), "host"),
            plural(len(network.slow_links), "link"),
        )
        yield f"In all, {hosts} and {links} are slow; --json has them."
    tried = sum(rate is not None for row in network.bytes_per_s for rate in row) // 2
    if len(network.hosts) == 2:
        yield f"The two hosts reach {usual}. It takes a third to tell whether one of them is slow."
    elif not network.slow_hosts and not network.slow_links:
        of_all = len(network.hosts) * (len(network.hosts) - 1) // 2
        some = f"{tried:,} of " * (tried < of_all)
        yield f"No host stands out in {some}{plural(of_all, 'pair')} of hosts, at {usual}."


def _about_pairs(bench: Bench) -> Iterator[str]:
    """Those that no slow host, or link between hosts, accounts for."""
    hosts = set(bench.network.slow_hosts if bench.network else ())
    links = set(map(frozenset, bench.network.slow_links if bench.network else ()))
    slow = [
        pair
        for pair in sorted(bench.pairs, key=lambda pair: pair.bytes_per_s)
        if pair.slow and hosts.isdisjoint(pair.hosts) and frozenset(pair.hosts) not in links
    ]

    def usual_text(like: Pair) -> str:
        ends = len(set(like.hosts))
        rates = (pair.bytes_per_s for pair in bench.pairs if len(set(pair.hosts)) == ends)
        return rate_text(statistics.median_high(rates))

    for pair in slow[:_LISTED]:
        where = f" (on {' and '.join(dict.fromkeys(pair.hosts))})" if bench.network else ""
        yield (
            f"The link between ranks {pair.ranks[0]} and {pair.ranks[1]}{where} is slow: "
            f"{rate_text(pair.bytes_per_s)}, and the median is {usual_text(pair)}."
        )
    if len(slow) > _LISTED:
        yield f"{plural(len(slow), 'link')} are slow in all."
    if not slow and not bench.network:
        pairs = plural(len(bench.pairs), "pair")
        yield f"No link stands out among {pairs}, at {usual_text(bench.pairs[0])}."


def _matrix_text(network: Network) -> str:
    """Where the hosts don't fit, the slow ones come first."""
    named = {*network.slow_hosts, *itertools.chain(*network.slow_links)}
    by_interest = sorted(range(len(network.hosts)), key=lambda at: network.hosts[at] not in named)
    shown = sorted(by_interest[:_LISTED])
    rows = [
        [network.hosts[one], *(rate_text(network.bytes_per_s[one][other]) for other in shown)]
        for one in shown
    ]
    table = columns_text(["", *(network.hosts[at] for at in shown)], rows, left=1)
    hidden = len(network.hosts) - len(shown)
    return f"Between hosts, each way\n{table}" + f"\n{omitted_text(hidden, 'host')}" * bool(hidden)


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
