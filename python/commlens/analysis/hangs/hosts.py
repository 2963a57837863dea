"""Puts causes in terms of hosts, and marks those that rest on records which aren't all there."""

import dataclasses
import signal
from collections import defaultdict
from collections.abc import Iterator, Mapping

from commlens.analysis.hangs.causes import Cause
from commlens.analysis.hangs.deaths import had_long_waited
from commlens.analysis.hangs.graph import PendingOp
from commlens.analysis.hangs.job import Job
from commlens.analysis.hangs.waits import Wait
from commlens.tables.process import ProcessState
from commlens.wording import hosts_text, ranks_text, runs_text

_OF_ONE_RANK = ("dead", "missing", "stalled")  # kinds that a whole host can share


def across_hosts(job: Job, causes: list[Cause]) -> list[Cause]:
    """Merges the causes that are one host's or the network's, and allows for lost records."""
    causes = _by_host(job, _with_network(job, causes))
    if not job.tables.absent_ranks:
        return causes
    # Ranks that differ, or wait for each other, do so whatever the others did.
    for cause in causes:
        refused = cause.row is not None and cause.row.refused
        cause.suspected |= cause.kind not in ("mismatch", "deadlock") and not refused
    unseen = [
        each for each in causes if each.ranks and job.state(each.ranks[0]) is ProcessState.NO_RECORD
    ]
    # A launcher ends its ranks when one of them has lost a peer.
    return [each for each in causes if not (unseen and each.kind == "dead" and not each.pending)]


def _with_network(job: Job, causes: list[Cause]) -> list[Cause]:
    """Ops between hosts that all ranks have reached, and that end for none, are one fault.

    It is a host's if that alone is in all of them. One such op can't tell which of its hosts is
    cut off, since the rest starve behind it.
    """
    stalled = [each for each in causes if each.kind == "stalled" and not each.link]
    spans = {
        id(cause): hosts
        for cause in stalled
        if all(isinstance(node, PendingOp) and not node.blocked_on for node in cause.nodes)
        and (hosts := _hosts_by_op(job, cause))
        and all(len(each) > 1 for each in hosts)
        and len(job.hosts_of(cause.ranks)) > 1  # else the other hosts have finished it
    }
    if not spans:
        return causes
    parts = [cause for cause in stalled if id(cause) in spans]
    by_op = [hosts for each in spans.values() for hosts in each]
    common = set.intersection(*by_op)
    at_fault = job.ranks_by_host[min(common)] if len(common) == 1 else []
    network = dataclasses.replace(
        parts[0],
        ranks=at_fault,
        nodes=[node for cause in parts for node in cause.nodes],
        suspected=not at_fault or all(cause.suspected for cause in parts),
        between=sorted(common or set.union(*by_op)),
    )
    return [*(cause for cause in causes if id(cause) not in spans), network]


def _hosts_by_op(job: Job, cause: Cause) -> list[set[str]]:
    return [
        set(job.hosts_of([*node.inside, *node.finished]))
        for node in cause.nodes
        if isinstance(node, PendingOp)
    ]


def _by_host(job: Job, causes: list[Cause]) -> list[Cause]:
    """Ranks of one host are waited for in different groups, or end in different ways."""
    alike: dict[object, list[Cause]] = defaultdict(list)
    for cause in causes:
        hosts = job.hosts_of(cause.ranks)
        merges = cause.kind in _OF_ONE_RANK and len(hosts) == 1 and not cause.between
        alike[(cause.kind, hosts[0], job.state(cause.ranks[0])) if merges else id(cause)].append(
            cause
        )
    merged = []
    for some in alike.values():
        ranks = sorted({rank for cause in some for rank in cause.ranks})
        if len(some) > 1 and job.whole_hosts(ranks):
            nodes = [node for cause in some for node in cause.nodes]
            suspected = all(cause.suspected for cause in some)
            some = [dataclasses.replace(some[0], ranks=ranks, nodes=nodes, suspected=suspected)]
        merged += some
    return merged


def faulty_hosts(job: Job, cause: Cause, waits: Mapping[int, Wait]) -> list[str]:
    """The hosts that died or fell silent, or whose GPU or link stalled.

    Any other fault is the job's own, and would come back on whichever host took this one's place.
    """
    ranks = [rank for rank in cause.ranks if rank in job.processes]
    if cause.kind == "dead":
        ranks = _lost_with_their_host(job, ranks, waits)
    elif cause.kind == "stalled" and ranks and not job.is_cut_short(ranks[0]):
        on_gpu = cause.row is not None and cause.row.device != "cpu"
        may_be_hardware = on_gpu or bool(cause.between)
        ranks = [r for r in ranks if may_be_hardware and not job.processes[r].was_stopped]
    elif cause.kind in ("missing", "stalled"):
        ranks = [rank for rank in ranks if job.is_cut_short(rank)]
    else:
        return []
    hosts = job.hosts_of(ranks)
    # What strikes every host singles none out. But a job's only host can have a GPU that stalls.
    is_everywhere = len(hosts) == len(job.ranks_by_host)
    return [] if is_everywhere and (len(hosts) > 1 or cause.kind != "stalled") else hosts


def _lost_with_their_host(job: Job, ranks: list[int], waits: Mapping[int, Wait]) -> list[int]:
    """A keeper that made its last copy outlived its rank, and so did the host."""
    killed = [rank for rank in ranks if job.state(rank) is ProcessState.KILLED]
    if not killed or had_long_waited(job, waits, killed[0]):  # then it was ended for hanging
        return []
    # Launchers ask first, and the OOM killer takes one rank, so this was aimed at the host.
    is_whole_host = len(killed) > len(job.whole_hosts(killed)) > 0
    if is_whole_host and all(job.processes[rank].signal == signal.SIGKILL for rank in killed):
        return killed
    return [rank for rank in killed if job.processes[rank].lag_s]


def about_records(job: Job) -> Iterator[str]:
    """Warnings on what the records can't show."""
    if gaps := job.tables.absent_ranks:
        yield f"There is no usable record of {runs_text('rank', gaps)}"
    processes = sorted(job.processes.items())
    if copied := [rank for rank, each in processes if each.is_live_copy]:
        yield (
            f"The records of {ranks_text(copied)} are copies of running ones, or have stopped "
            "being written, so this is as of when they end"
        )
    if silent := [rank for rank, each in processes if each.is_silent]:
        yield (
            f"The records of {ranks_text(silent)} on {hosts_text(job.hosts_of(silent))} break off "
            "without a last copy: all processes there were killed at once, or the host or its "
            "way to these files is down"
        )
