"""Measures what the cluster can do."""

import itertools
from collections.abc import Iterator

import torch

from commlens.tables.bench import SCHEMA, Bench, Measurement, Skew
from commlens.tables.ops import bus_factor
from commlens.workloads.collectives import Trials
from commlens.workloads.fitting import fit_line
from commlens.workloads.flops import measure_devices, prepare_step
from commlens.workloads.options import BenchOptions
from commlens.workloads.pairing import network_of
from commlens.workloads.pairs import measure_pairs
from commlens.workloads.world import World, unrecorded

_IN_PARTS = ("all_gather", "reduce_scatter", "all_to_all")
_BRIEF_S = 0.05  # a brief sweep ends once an op takes this long, so that a slow link costs little


def run(world: World, options: BenchOptions) -> Bench:
    dtype = getattr(torch, options.dtype)
    padding = min(options.skew_ratio or 1, world.size)
    # An input, an output and the expected result are held at once.
    world.require_memory(int(3 * padding * max(options.sizes_bytes)))
    step = prepare_step(world, options.model) if options.flops else None
    trials = Trials(world, dtype)
    trials.all_reduce(1).count_wrong(world)  # NCCL's first op must be of all ranks
    results = [list(_sweep(world, trials, op, options)) for op in options.ops]
    with unrecorded():  # so that a report on the record has the sweep alone
        skew = tuple(_compare_skewed(world, trials, options)) if options.skew_ratio else ()
        largest_bytes = (
            max(each.bytes for each in results[0]) if options.brief else max(options.sizes_bytes)
        )
        pairs, rounds = (
            measure_pairs(world, trials, options, largest_bytes) if options.pairs else ((), 0)
        )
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
        pair_rounds=rounds,
        network=network_of(pairs),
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
        if options.brief and time_s > _BRIEF_S:
            return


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
