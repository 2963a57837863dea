"""Makes a finding of what a rule has concluded from a log."""

from collections.abc import Iterable
from typing import Any

from commlens.analysis.hangs.findings import Advice, Finding, Place, advice_fields
from commlens.analysis.hangs.sentences import op_text
from commlens.tables.log import Log
from commlens.wording import hosts_text, ranks_text


def suspected(
    kind: str,
    message: str,
    advice: Advice | None,
    *,
    ranks: Iterable[int] = (),
    suspects: Iterable[int] = (),
    at: Place | None = None,
    **fields: Any,
) -> Finding:
    """`ranks` are at fault, `suspects` may be, and `at` is the op that the finding is about."""
    names = ("op", "group", "seq", "site", "user_site")
    about = {name: getattr(at, name) for name in names} if at else {}
    return Finding(
        kind=kind,
        ranks=tuple(sorted(ranks)),
        message=f"{message[0].upper()}{message[1:]}.",
        suspects=tuple(sorted(suspects)),
        **{"suspected": True, **about, **advice_fields(advice), **fields},
    )


def who(log: Log, ranks: Iterable[int]) -> str:
    """As in "ranks 4-7 (node1)". The hosts are left out if the job has only one."""
    ordered = sorted(ranks)
    hosts = hosts_of(log, ordered)
    is_telling = len(set(log.hosts.values())) > 1 and log.hosts.keys() >= set(ordered)
    return ranks_text(ordered) + f" ({hosts_text(hosts)})" * is_telling


def hosts_of(log: Log, ranks: Iterable[int]) -> tuple[str, ...]:
    return tuple(sorted({log.hosts[rank] for rank in ranks if rank in log.hosts}))


def waiting_text(log: Log, place: Place) -> str:
    verb = "timed out" if place.status == "failed" else "waited"
    return f"{who(log, place.ranks)} {verb} in {op_text(place)}"
