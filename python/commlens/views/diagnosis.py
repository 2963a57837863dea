"""A check's findings for the terminal: each in a sentence, then its evidence, cause and fix."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from commlens.analysis.hangs.findings import Check, Finding, Place, RankStack
from commlens.analysis.hangs.sentences import op_text
from commlens.tables.process import ProcessState, RankProcess
from commlens.views.job import attempts_section
from commlens.views.outside_waits import outside_wait_lines
from commlens.views.text import omitted_text, printable, warning_lines
from commlens.wording import hosts_text, plural, ranks_text, time_text

# How many of each are shown, so that a finding fits on a screen. The JSON has them all.
_FINDINGS, _PLACES, _STACKS, _FRAMES = 5, 6, 3, 10
_LEAST_IDLE_S = 0.1  # a last sign of life is only as exact as the heartbeat


def check_text(check: Check, *, whole_stacks: bool = False) -> str:
    """What `commlens check` prints."""
    parts = [finding_text(each, check.processes) for each in check.findings[:_FINDINGS]]
    if len(check.findings) > _FINDINGS:
        parts.append(omitted_text(len(check.findings) - _FINDINGS, "finding"))
    if not check.findings:
        parts.append(printable(check.all_clear) if check.all_clear else _all_clear(check))
    elif _may_pass(check.findings[0]) and ProcessState.RUNNING.value in check.states:
        parts.append(
            "The job is still running, and a long checkpoint or evaluation looks the same."
        )
    if check.stacks:
        parts.append("\n".join(map(printable, _stack_lines(check.stacks, whole=whole_stacks))))
    elif whole_stacks:
        parts.append("There is no stack to show: the ranks have exited, or were not sampled.")
    if attempts := attempts_section(check.attempts, check.goodput, check.repeated_hosts):
        parts.append(attempts.text)
    warnings = list(check.warnings)
    if check.unseen and check.findings:
        warnings.append(f"commlens can't see the communication through {', '.join(check.unseen)}")
    if warnings:
        parts.append("\n".join(warning_lines(warnings)))
    return "\n\n".join(filter(None, [*parts, check.advice]))


def finding_text(finding: Finding, processes: Sequence[RankProcess]) -> str:
    return "\n".join(map(printable, _lines(finding, processes)))


def host_list(hosts: Iterable[str]) -> str:
    """For a command line. Slurm would read a name with a slash as a file's, and expand brackets."""
    return ",".join(re.sub(r"^-|[^A-Za-z0-9._-]", "_", host) for host in hosts)


def finding_line(finding: Finding) -> str:
    return f"{'suspected ' * finding.suspected}{finding.kind}: {finding.message}"


def _may_pass(finding: Finding) -> bool:
    waits = not any(place.status == "failed" for place in finding.waits)
    return finding.suspected and waits and finding.kind != "dead" and finding.field != "network"


def _all_clear(check: Check) -> str:
    states = ", ".join(f"{len(ranks):,} {state}" for state, ranks in check.states.items())
    covered = (
        f"{plural(check.events, 'event')} of "
        f"{plural(sum(map(len, check.states.values())), 'rank')} ({states})"
    )
    if check.worlds:
        covered = f"{plural(check.events, 'event')} of {len(check.worlds):,} worlds"
    sentence = f"No hang, mismatch or dead rank in {covered}."
    if check.unseen:
        sentence = (
            "A hang or a desync can't be ruled out: commlens can't see the communication through "
            f"{', '.join(check.unseen)}. It found none in {covered}."
        )
    if check.idle_ranks:
        verb = "is" if len(check.idle_ranks) == 1 else "are"
        sentence += f" {ranks_text(check.idle_ranks).capitalize()} {verb} waiting for work."
    elif check.idle_s is not None:
        sentence += f" But no rank has launched an op for {time_text(check.idle_s)}."
    elif ProcessState.RUNNING.value in check.states:
        sentence += f" An op counts as stuck after {time_text(check.stuck_after_s)}."
    return sentence


def _lines(finding: Finding, processes: Sequence[RankProcess]) -> Iterator[str]:
    yield finding_line(finding)
    if finding.ranks:
        who = _who(finding.ranks, finding) + _process_text(finding, finding.processes or processes)
        yield from _labelled("At fault:", [who])
    if finding.suspects:
        yield from _labelled("Possibly:", [_who(finding.suspects, finding)])
    if finding.step is not None:
        yield from _labelled("Step:", [str(finding.step)])
    if finding.region is not None:
        yield from _labelled("Region:", [finding.region])
    # Where ranks are in the wrong op, the lines of those ops say more.
    if finding.kind not in ("mismatch", "deadlock"):
        is_alive = finding.state in (ProcessState.RUNNING, ProcessState.STOPPED)
        stacks = _stack_lines(finding.stacks or (), whole=False)
        yield from _labelled("Stack:" if is_alive else "Last stack:", stacks)
        yield from _listed("Last op:", [last_text(place) for place in finding.last])
    waits = (*finding.waits, *finding.waits_in_other_worlds)
    yield from _listed("Waiting:", [_wait_text(place, finding) for place in waits])
    if finding.ended_after:
        yield from _labelled("Ended after:", [f"{ranks_text(finding.ended_after)}, not at fault"])
    if finding.cause and finding.fix:
        yield from _labelled("Cause:", [finding.cause])
        yield from _labelled("Fix:", [finding.fix])


def _listed(label: str, texts: list[str]) -> Iterator[str]:
    if len(texts) > _PLACES:
        texts = [*texts[:_PLACES], omitted_text(len(texts) - _PLACES, "op")]
    return _labelled(label, texts)


def _labelled(label: str, texts: Iterable[str]) -> Iterator[str]:
    for index, text in enumerate(texts):
        yield f"  {'' if index else label:13}{text}"


def _process_text(finding: Finding, processes: Sequence[RankProcess]) -> str:
    pids = [each.pid for each in processes if (each.rank,) == finding.ranks and each.pid]
    hosts = hosts_text(finding.hosts)
    return f"{f', pid {pids[0]}' if pids else ''}{hosts and f' on {hosts}'}"


def _stack_lines(stacks: Sequence[RankStack], *, whole: bool) -> Iterator[str]:
    for each in stacks if whole else stacks[:_STACKS]:
        yield f"{ranks_text(each.ranks)}, {each.thread}, for {time_text(each.for_s)} in"
        frames = each.outline if whole else each.outline[:_FRAMES]
        yield from (f"  {frame}" for frame in frames)
        if len(frames) < len(each.outline):
            yield "  ..."
        yield from outside_wait_lines(each.outside_waits, whole=whole)
    if not whole and len(stacks) > _STACKS:
        yield f"... and {plural(len(stacks) - _STACKS, 'more stack')}; --stacks shows all."


def _who(ranks: Sequence[int], finding: Finding) -> str:
    """Where a job has several worlds, each process goes by its rank in its own."""
    wanted, by_world = set(ranks), defaultdict(list)
    for name in (each.name for each in finding.processes if each.rank in wanted and each.name):
        world, _, rank = name.rpartition(" rank ")
        by_world[world].append(int(rank))
    if sum(map(len, by_world.values())) < len(wanted):
        return " ".join(filter(None, [finding.world, ranks_text(ranks)]))
    return " and ".join(f"{world} {ranks_text(sorted(own))}" for world, own in by_world.items())


def _wait_text(place: Place, finding: Finding) -> str:
    who = f"{place.world} {ranks_text(place.ranks)}" if place.world else _who(place.ranks, finding)
    age = "" if place.age_s is None else f" for {time_text(place.age_s)}"
    failed = ", until it failed" * (place.status == "failed")
    return f"{who}{age} in {op_text(place)}{failed}"


def last_text(place: Place) -> str:
    verb = {"ok": "finished", "pending": "launched", "failed": "failed in"}[place.status]
    step = "" if place.step is None else f", in step {place.step}"
    idle = (place.age_s or 0) >= _LEAST_IDLE_S
    age = f", and nothing for {time_text(place.age_s)} after" * idle
    return f"{ranks_text(place.ranks)} {verb} {op_text(place)}{step}{age}"
