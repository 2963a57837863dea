"""Which ranks `bench --pairs` tries together, and what their rates say of the hosts."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from commlens.tables.bench import Network, Pair

Round = list[tuple[int, int]]
MOST_ROUNDS = 32  # between hosts; a slow host shows in each, and only a slow link needs them all


def round_robin(size: int) -> Iterator[Round]:
    """Every pair once, and nobody twice in a round. Early rounds pair near and far ones alike."""
    circle = size - 1 + size % 2
    for total in range(circle):
        pairs = [(one, (total - one) % circle) for one in range(circle)]
        pairs = [(one, circle if one == other else other) for one, other in pairs if one <= other]
        if pairs := [(low, high) for low, high in pairs if high < size]:
            yield pairs


def plan_rounds(hosts: Sequence[str]) -> Iterator[Round]:
    """Takes each rank's host. Between two hosts the n-th ranks are paired, as their NICs are."""
    by_host = defaultdict(list)
    for rank, host in enumerate(hosts):
        by_host[host].append(rank)
    ranks = list(by_host.values())
    for within in itertools.zip_longest(*(round_robin(len(each)) for each in ranks), fillvalue=[]):
        yield [(own[a], own[b]) for own, pairs in zip(ranks, within, strict=True) for a, b in pairs]
    for between in itertools.islice(round_robin(len(ranks)), MOST_ROUNDS):
        rails = (rail for a, b in between for rail in zip(ranks[a], ranks[b], strict=False))
        yield [(min(rail), max(rail)) for rail in rails]


def usual_rate(rates: Sequence[float]) -> float:
    """One slow host of three is in two of the three pairs, so the median would be its rate."""
    return sorted(rates)[len(rates) * 3 // 4]


def network_of(pairs: Sequence[Pair]) -> Network | None:
    hosts = list(dict.fromkeys(host for pair in pairs for host in pair.hosts))
    between: dict[frozenset[str], list[Pair]] = defaultdict(list)
    for pair in pairs:
        if pair.hosts[0] != pair.hosts[1]:
            between[frozenset(pair.hosts)].append(pair)
    if not between:
        return None
    rates = {link: sum(pair.bytes_per_s for pair in some) for link, some in between.items()}
    slow = {link for link, some in between.items() if _is_slow(some)}
    links_of = defaultdict(list)
    for link in between:
        for host in link:
            links_of[host].append(link)
    # It is slow with all the hosts that are quick with some other.
    quick = {host for link in between.keys() - slow for host in link}
    slow_hosts = [
        host
        for host in hosts
        if host not in quick and sum(len(link & quick) for link in links_of[host]) > 1
    ]
    slow_links = sorted((min(link), max(link)) for link in slow if link.isdisjoint(slow_hosts))
    matrix = (tuple(rates.get(frozenset((one, other))) for other in hosts) for one in hosts)
    usual = statistics.median([rates[link] for link in rates.keys() - slow] or rates.values())
    return Network(tuple(hosts), tuple(matrix), usual, tuple(slow_hosts), tuple(slow_links))


def _is_slow(rails: Sequence[Pair]) -> bool:
    return 2 * sum(pair.slow for pair in rails) > len(rails)
