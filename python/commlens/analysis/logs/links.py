"""Finds the link at which an op stopped, from who finished it and from NCCL's rings.

Data goes round a ring, so a dead link leaves the op unfinished on the ranks just after it. The
ranks before it need nothing from those: a small broadcast ends for them as if nothing were wrong.
"""

from collections.abc import Collection, Iterator

from commlens.analysis.hangs.findings import Advice, Finding, Link
from commlens.analysis.logs.findings import hosts_of, suspected, waiting_text, who
from commlens.analysis.logs.standings import Group, Standings, needs_all
from commlens.tables.log import Log

_CHAINS = ("broadcast", "reduce")  # NCCL always runs these along its rings
TEST_THE_NETWORK = (
    "Look for `NCCL WARN` lines and for errors in those hosts' `dmesg` and port counters, and run "
    "`commlens bench` or nccl-tests between them."
)


def find_broken_link(standings: Standings, group: Group) -> Iterator[Finding]:
    """Yields a finding if the group's earliest op ended for some ranks and not for others."""
    log, stuck, finished = standings.log, {each.rank for each in group.first}, group.finished
    is_chain = group.op.op in _CHAINS
    # A rank that never came would hold up all after it, but explains only one rank's silence.
    unheard = standings.silent if group.is_world and is_chain else set()
    if not stuck or not (finished or len(unheard) > 1):
        return
    place = standings.place_of(group.first)
    link = _link_into(log, stuck, finished, unheard) if group.is_world else None
    if finished:
        others = f"though {who(log, finished)} had finished it"
    else:
        others = f"while {who(log, unheard)}, which can finish one without them, printed no timeout"
    seen = f"{waiting_text(log, place)}, {others}"
    # A rank that alone is stuck, in an op that all have begun, has only its own GPU and link left.
    is_alone = len(stuck) == 1 < len(finished) and standings.is_whole and needs_all(group.op.op)
    is_alone &= not link or len(hosts_of(log, (link.rank, *stuck))) < 2
    if link and link.peer is not None:
        ends = (link.rank, link.peer)
        other = "" if link.rank in finished else f", unless rank {link.rank} never launched it"
        yield suspected(
            "stalled",
            f"the op stopped at the link {_link_text(log, *ends)}: {seen}",
            Advice(f"Data sent over that link never arrived{other}.", TEST_THE_NETWORK),
            ranks=stuck if is_alone else (),
            suspects=() if is_alone else ends,
            at=place,
            field="network" if len(hosts_of(log, ends)) > 1 else None,
            link=link,
            hosts=hosts_of(log, stuck if is_alone else ends),
        )
        return
    causes = [f"Data was lost on its way to {who(log, stuck)}, as over a faulty network link"]
    if len(stuck) == 1:
        causes.append("its GPU has hung")
    if needs_all(group.op.op):
        causes.append("the ranks' tensors differ in size")
    elif not standings.is_whole or not log.size_is_stated:
        causes.append("a rank that the log doesn't show never launched it")
    rings = (
        "" if log.network.rings else " With NCCL_DEBUG=INFO the log would show which link it is."
    )
    is_on_one_host = bool(log.network.hosts) and not log.network.spans_hosts
    yield suspected(
        "stalled",
        seen,
        Advice(f"{'; or '.join(causes)}.", TEST_THE_NETWORK + rings),
        ranks=stuck if is_alone else (),
        suspects=stuck if len(stuck) == 1 and not is_alone else (),
        at=place,
        field=None if is_alone or is_on_one_host else "network",
    )


def _link_into(
    log: Log, stuck: Collection[int], finished: Collection[int], unheard: Collection[int]
) -> Link | None:
    """Takes the first ring on which the stuck ranks follow each other, as a small op does."""
    for channel, ring in log.network.rings.items():
        pairs = zip((ring[-1], *ring), ring, strict=False)
        entries = [(one, next_) for one, next_ in pairs if next_ in stuck and one not in stuck]
        if len(entries) != 1:
            continue
        [(sender, receiver)] = entries
        # Silence says nothing of a rank whose other output isn't in the log, or on a host's bus.
        crosses_hosts = len(hosts_of(log, (sender, receiver))) > 1
        if sender in finished or (sender in unheard and crosses_hosts):
            return Link(sender, channel, "send", receiver, receiver, None, None, None)
    return None


def _link_text(log: Log, sender: int, receiver: int) -> str:
    hosts = [log.hosts[rank] for rank in (sender, receiver) if rank in log.hosts]
    where = f", between {hosts[0]} and {hosts[1]}" if len(set(hosts)) > 1 else ""
    transport = log.network.transports.get((sender, receiver))
    return f"from rank {sender} to rank {receiver}{where}" + (
        f" ({transport})" if transport else ""
    )
