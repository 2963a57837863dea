"""Diagnoses a job of which there are only logs or RAS output."""

import dataclasses
from collections.abc import Sequence

from commlens.analysis.hangs.findings import SCHEMA, Check, Finding
from commlens.analysis.logs.failures import find_causes, find_hints, find_last_resort
from commlens.analysis.logs.findings import hosts_of
from commlens.analysis.logs.ras import RasDiagnosis
from commlens.analysis.logs.standings import Standings
from commlens.analysis.logs.timeouts import explain_timeouts
from commlens.tables.log import Log
from commlens.tables.process import RankProcess
from commlens.wording import plural

NEXT_RUN = (
    "A log proves little. To get the stacks, the step and the rank at fault, record the next run: "
    "commlens run -o DIR -- COMMAND, and then commlens check DIR."
)
_MAX_FINDINGS = 100  # as for records: a job with thousands of groups can have one in each


def check_log(log: Log, warnings: Sequence[str], stuck_after_s: float) -> Check:
    standings = Standings(log)
    findings = find_causes(log) or [*explain_timeouts(standings), *find_hints(standings)]
    findings = [
        dataclasses.replace(each, hosts=each.hosts or hosts_of(log, each.ranks))
        for each in findings or find_last_resort(standings)
    ]
    findings[:1] = [_with_waits(standings, each) for each in findings[:1]]
    states = {}
    if findings:
        states = {
            "timed_out": standings.timed_out,
            "cut_off": log.cut_off - standings.timed_out,
            "waiting": standings.waiting - standings.timed_out - log.cut_off,
            "idle": standings.idle,
            "silent": standings.silent,
        }
    if standings.waiting and not log.size_is_stated:
        last = log.world_size - 1
        unknown = f"The log doesn't say how many ranks there were; any above {last} are silent"
        warnings = [*warnings, unknown]
    processes = {
        rank: RankProcess(rank, host, log.network.rank_pids.get(rank), None)
        for rank, host in log.hosts.items()
    }
    world_size = log.world_size
    if log.ras:
        ras = RasDiagnosis(log.ras)
        findings = [*ras.findings(), *findings]
        world_size = max(world_size, ras.status.gpus)
        named = {
            rank: RankProcess(rank, host, pid, None) for (host, pid, _), rank in ras.ranks.items()
        }
        processes = named | processes
    return Check(
        schema=SCHEMA,
        findings=tuple(findings[:_MAX_FINDINGS]),
        world_size=world_size,
        states={name: tuple(sorted(ranks)) for name, ranks in states.items() if ranks},
        events=len(log.timeouts),
        stuck_after_s=stuck_after_s,
        warnings=tuple(warnings),
        processes=tuple(processes[rank] for rank in sorted(processes)),
        advice=NEXT_RUN if states else None,
        all_clear=None if findings else _all_clear(log),
    )


def _with_waits(standings: Standings, finding: Finding) -> Finding:
    """A log doesn't show who waits for whom, so the first finding lists all waits."""
    waiting = tuple(sorted(standings.waiting - set(finding.ranks)))
    return dataclasses.replace(
        finding,
        waiting=waiting,
        held_up=tuple(sorted(standings.waiting)),
        waits=standings.places,
        waited_s=max((each.age_s for each in standings.places if each.age_s), default=None),
    )


def _all_clear(log: Log) -> str:
    if log.ras:
        return (
            "NCCL's RAS shows no rank that is dead, has failed or stays behind. "
            "It counts only the collectives that were launched, so it would show neither a hang in "
            "one that all ranks have launched nor one in sends and recvs."
        )
    return (
        f"The log shows no timeout or crash. It has NCCL's lines from "
        f"{plural(len(log.network.hosts), 'host')}, and would not show a hang before its timeout."
    )
