"""Measures what the cluster can do."""

import itertools
import statistics
from collections.abc import Iterator

import torch

from commlens.tables.bench import SCHEMA, SLOW_SHARE, Bench, Measurement, Pair, Skew
from commlens.tables.ops import bus_factor
from commlens.workloads.collectives import Trials
from commlens.workloads.fitting import fit_line
from commlens.workloads.flops import measure_devices, prepare_step
from commlens.workloads.options import BenchOptions
from commlens.workloads.world import World, slowest_s, unrecorded

_IN_PARTS = ("all_gather", "reduce_scatter", "all_to_all")
_PAIR_BYTES = 16 * 2**20
_RETESTED_PAIRS = 64


def run(world: World, options: BenchOptions) -> Bench:
    dtype = getattr(torch, options.dtype)
    padding = min(options.skew_ratio or 1, world.size)
    world.require_memory(int(3 * padding * max(options.sizes_bytes)))
    step = prepare_step(world, options.model) if options.flops else None
    trials = Trials(world, dtype)
    trials.all_reduce(1).count_wrong(world)  # NCCL's first op must be of all ranks
    results = [list(_sweep(world, trials, op, options)) for op in options.ops]
    with unrecorded():  # so that a report on the record has the sweep alone
        skew = tuple(_compare_skewed(world, trials, options)) if options.skew_ratio else ()
        pairs = _measure_pairs(world, trials, options) if options.pairs else ()
        devices = measure_devices(world, step, options) if step else ()
    return Bench(
        schema=SCHEMA,
        backend=world.backend,
        world_size=world.size,
        dtype=options.dtype,
        results=tuple(itertools.chain(*results)),
        fits=tuple(fit_line(each) for each in results if len(each) > 2),
        skew=skew,
        pairs=pairs,
        devices=devices,
    )


def _item_bytes(options: BenchOptions) -> int:
    return int(getattr(torch, options.dtype).itemsize)


def _sweep(world: World, trials: Trials, op: str, options: BenchOptions) -> Iterator[Measurement]:
    parts, item_bytes = world.size if op in _IN_PARTS else 1, _item_bytes(options)
    for count in dict.fromkeys(max(size // item_bytes // parts, 1) for size in options.sizes_bytes):
        trial, size_bytes = getattr(trials, op)(count * parts), count * parts * item_bytes
        wrong = trial.count_wrong(world)
        time_s = world.time_slowest(trial.run, options.warmup, options.repeats)
        busbw = size_bytes / time_s * (bus_factor(op.removesuffix("_recv"), world.size) or 0)
        yield Measurement(op, size_bytes, count, time_s, size_bytes / time_s, busbw, wrong)


def _compare_skewed(world: World, trials: Trials, options: BenchOptions) -> Iterator[Skew]:
    """Rank 0 has the large shard. The padded forms leave out the copy into the padded buffer."""
    ratio, item_bytes = options.skew_ratio or 1, _item_bytes(options)
    for op, size_bytes in itertools.product(_IN_PARTS[:2], options.sizes_bytes):
        small = max(int(size_bytes // item_bytes / (ratio + world.size - 1)), 1)
        counts = [round(small * ratio), *[small] * (world.size - 1)]
        times_s, wrong = [], 0
        for name, argument in ((op, counts[0] * world.size), (f"grouped_{op}", counts)):
            trial = getattr(trials, name)(argument)
            wrong += trial.count_wrong(world)
            times_s.append(world.time_slowest(trial.run, options.warmup, options.repeats))
        yield Skew(op, sum(counts) * item_bytes, ratio, times_s[0], times_s[1], wrong)


def rounds_of_pairs(size: int) -> Iterator[list[tuple[int, int]]]:
    """Every pair once, and no rank twice in a round."""
    for total in range(size):
        pairs = [(rank, (total - rank) % size) for rank in range(size)]
        if pairs := [(low, high) for low, high in pairs if low < high]:
            yield pairs


def _measure_pairs(world: World, trials: Trials, options: BenchOptions) -> tuple[Pair, ...]:
    """Pairs that run at once can slow each other, so one that seems slow is tried again alone."""
    count = max(min(max(options.sizes_bytes), _PAIR_BYTES) // _item_bytes(options), 1)
    size_bytes = count * _item_bytes(options)

    def rates_of(pairs: list[tuple[int, int]]) -> dict[tuple[int, int], float]:
        peer = next((sum(pair) - world.rank for pair in pairs if world.rank in pair), None)
        action = (lambda: None) if peer is None else trials.exchange(count, peer).run
        spans = world.gather(world.time_each(action, max(options.warmup, 1), options.repeats))
        return {(a, b): size_bytes / slowest_s([spans[a], spans[b]]) for a, b in pairs}

    rates: dict[tuple[int, int], float] = {}
    for pairs in rounds_of_pairs(world.size):
        rates |= rates_of(pairs)
    # Links within a host are rightly faster than those between hosts.
    hosts = world.gather(world.host)
    alike: dict[bool, list[float]] = {True: [], False: []}
    for (a, b), rate in rates.items():
        alike[hosts[a] == hosts[b]].append(rate)
    usual = {local: statistics.median_high(each) for local, each in alike.items() if each}

    def is_slow(pair: tuple[int, int]) -> bool:
        return rates[pair] < SLOW_SHARE * usual[hosts[pair[0]] == hosts[pair[1]]]

    for pair in sorted(filter(is_slow, rates), key=rates.__getitem__)[:_RETESTED_PAIRS]:
        rates[pair] = max(rates[pair], rates_of([pair])[pair])
    return tuple(Pair(pair, size_bytes, rates[pair], is_slow(pair)) for pair in sorted(rates))
