"""Measures the bandwidth between pairs of ranks, many pairs at a time."""

import torch

from commlens.tables.bench import SLOW_SHARE, Pair
from commlens.workloads.collectives import Trials
from commlens.workloads.options import BenchOptions
from commlens.workloads.pairing import Round, plan_rounds, usual_rate
from commlens.workloads.world import World, slowest_s

_PAIR_BYTES = 16 * 2**20  # large enough that bandwidth counts, and not latency
_RETESTS = 32  # bounds the time if many pairs seem slow


def measure_pairs(
    world: World, trials: Trials, options: BenchOptions, largest_bytes: int
) -> tuple[tuple[Pair, ...], int]:
    """The pairs, and how many rounds they took.

    Pairs that run at once can slow each other, so those that seem slow are tried again apart.
    """
    item_bytes = getattr(torch, options.dtype).itemsize
    count = max(min(largest_bytes, _PAIR_BYTES) // item_bytes, 1)
    hosts, size_bytes = world.gather(world.host), count * item_bytes

    def rates_of(pairs: Round) -> dict[tuple[int, int], float]:
        peer = next((sum(pair) - world.rank for pair in pairs if world.rank in pair), None)
        action = (lambda: None) if peer is None else trials.exchange(count, peer).run
        spans = world.gather(world.time_each(action, max(options.warmup, 1), options.repeats))
        return {(a, b): size_bytes / slowest_s([spans[a], spans[b]]) for a, b in pairs}

    def link_of(pair: tuple[int, int]) -> frozenset[str]:
        return frozenset(hosts[rank] for rank in pair)

    rounds = list(plan_rounds(hosts))
    rates: dict[tuple[int, int], float] = {}
    for pairs in rounds:
        rates |= rates_of(pairs)
    # Links within a host are rightly faster than those between hosts.
    alike: dict[int, list[float]] = {}
    for pair, rate in rates.items():
        alike.setdefault(len(link_of(pair)), []).append(rate)
    usual = {ends: usual_rate(each) for ends, each in alike.items()}

    def is_slow(pair: tuple[int, int]) -> bool:
        return rates[pair] < SLOW_SHARE * usual[len(link_of(pair))]

    # Two hosts' ranks may share a NIC, so they are only comparable when they all run again.
    doubted = sorted(filter(is_slow, rates), key=rates.__getitem__, reverse=True)
    retests = dict.fromkeys(link_of(pair) if len(link_of(pair)) > 1 else pair for pair in doubted)
    for retest in list(retests)[:_RETESTS]:
        pairs = [pair for pair in rates if retest in (pair, link_of(pair))]
        rates |= {pair: max(rates[pair], rate) for pair, rate in rates_of(pairs).items()}
    measured = (
        Pair(pair, size_bytes, rates[pair], is_slow(pair), (hosts[pair[0]], hosts[pair[1]]))
        for pair in sorted(rates)
    )
    return tuple(measured), len(rounds) + min(len(retests), _RETESTS)
