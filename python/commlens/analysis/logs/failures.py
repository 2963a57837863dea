"""Makes findings of what ranks, launchers and NCCL said had gone wrong, other than a timeout."""

from collections.abc import Iterator, Sequence

from commlens.analysis.hangs.findings import Advice, Finding
from commlens.analysis.hangs.sentences import SIDES
from commlens.analysis.hangs.set_up_calls import grouped
from commlens.analysis.logs.findings import suspected, who
from commlens.analysis.logs.links import TEST_THE_NETWORK
from commlens.analysis.logs.standings import Standings
from commlens.tables.log import Failure, Log
from commlens.wording import hosts_text, plural

_KILLED = Advice(
    "SIGKILL mostly comes from the kernel's OOM killer, or from a scheduler's limit on memory.",
    "Look for `Out of memory` in that host's `dmesg`, and at the job's limit.",
)


def find_causes(log: Log) -> list[Finding]:
    """The failures that explain other ranks' timeouts and lost connections."""
    findings = [*_of_failures(log, [each for each in log.failures if each.is_cause])]
    findings += _of_mismatches(log)
    if absent := log.named_absent:
        message = f"{who(log, absent)} never reached a monitored barrier"
        findings += [] if findings else [suspected("missing", message, None, ranks=absent)]
    # A transfer to a process that has died fails in the same way as one over a dead link.
    return findings or [*_of_network(log)]


def find_hints(standings: Standings) -> list[Finding]:
    """The failures that may be causes or effects. They count only if their rank isn't waiting."""
    log = standings.log
    hints = [
        each for each in log.failures if not each.is_cause and each.rank not in standings.waiting
    ]
    return [*_of_failures(log, hints)]


def find_last_resort(standings: Standings) -> list[Finding]:
    """For a log that has only the effects of a failure."""
    log = standings.log
    if log.cut_off:
        message = f"{who(log, log.cut_off)} lost the connection to a peer"
        if standings.silent:
            message += f". The log has nothing of {who(log, standings.silent)}"
        advice = Advice(
            "A rank's process ended, or the network failed.",
            "Give `commlens check` the logs of all hosts, with the launcher's.",
        )
        return [suspected("missing", message, advice, suspects=standings.silent)]
    if log.counts:
        message = (
            f"{who(log, {each.rank for each in log.counts})} heard of a failure that the log lacks"
        )
        return [suspected("failed", message, None)]
    if set_up := log.network.unfinished:
        absent = set(range(set_up.size)) - set(set_up.ranks)
        message = (
            f"{who(log, set_up.ranks)} began to set up a communicator of {set_up.size:,} ranks, "
            "and none had finished where the log ends"
        )
        message += f". It has no such line of {who(log, absent)}" if absent else ""
        advice = Advice(
            "A rank never came, or the hosts can't reach each other. A job that is still starting "
            "looks the same.",
            "See that NCCL_SOCKET_IFNAME names an interface on which all hosts reach each other.",
        )
        return [suspected("missing" if absent else "stalled", message, advice, suspects=absent)]
    return []


def _of_failures(log: Log, failures: Sequence[Failure]) -> Iterator[Finding]:
    by_kind = grouped(failures, lambda each: (each.rank is None, each.text.partition(":")[0]))
    for alike in list(by_kind.values())[:SIDES]:
        first, ranks = alike[0], {each.rank for each in alike if each.rank is not None}
        names = who(log, ranks) if ranks else hosts_text([str(each.name) for each in alike])
        text = (
            first.text.replace("was ", "were ", 1)
            if len(alike) > 1 and first.is_signal
            else first.text
        )
        message = f"{names} {text}"
        if first.site:
            message += f", at {first.site.rpartition('/')[2]}"
        if not first.is_cause:
            message += ". The log doesn't show whether that is a cause, or follows from a timeout"
        yield suspected(
            "dead" if first.is_signal else "failed",
            message,
            _KILLED if first.text.endswith("SIGKILL") else None,
            ranks=ranks if first.is_cause else (),
            suspects=() if first.is_cause else ranks,
            site=first.site,
            user_site=first.site,
        )


def _of_mismatches(log: Log) -> Iterator[Finding]:
    for rank, field, text in log.mismatches[:1]:
        name = "a rank" if rank is None else who(log, [rank])
        yield suspected(
            "mismatch",
            f"ranks made one op differently: {name} {text}",
            Advice(
                "The rank that noticed need not be the one that is wrong.",
                "Make every rank launch the same collectives, with tensors of the same size.",
            ),
            suspects=[] if rank is None else [rank],
            field=field,
        )


def _of_network(log: Log) -> Iterator[Finding]:
    if not (errors := log.network.errors):
        return
    first = errors[0]
    hosts = sorted({each.host for each in errors})
    peers = sorted({each.peer for each in errors if each.peer})
    message = f"NCCL reported {plural(len(errors), 'network error')} on {hosts_text(hosts)}"
    message += f", in traffic with {hosts_text(peers)}" if peers else ""
    source = first.host if first.rank is None else f"rank {first.rank}"
    yield suspected(
        "failed",
        f"{message}. The first is of {source}: {first.text.rstrip('.')}",
        Advice(
            "A link, a port or a NIC failed, or the process at the other end had already died.",
            TEST_THE_NETWORK.replace("for `NCCL WARN` lines and ", ""),
        ),
        field="network",
        hosts=tuple(hosts),
    )
