"""A job's worlds, attempts, history and kinds of step, as sentences and tables."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from commlens.analysis.hangs.findings import AttemptRow
from commlens.analysis.job.history import Incident
from commlens.analysis.stats.report import SCREEN_ROWS, Report
from commlens.views.text import columns_text, omitted_text, printable
from commlens.wording import hosts_text, plural, ranks_text, share_text, time_text

_INCIDENTS = 3
_NOTABLE_SHARE = 0.04  # of an iteration, as for a slowdown


class Section(NamedTuple):
    """A sentence, perhaps a table, and what follows from it."""

    title: str
    opening: str
    head: Sequence[str] = ()
    cells: Sequence[Sequence[str]] = ()
    closing: Sequence[str] = ()

    @property
    def text(self) -> str:
        table = columns_text(list(self.head), [list(row) for row in self.cells], left=1)
        rows = [f"  {line}" for line in table.split("\n")] if self.cells else []
        return "\n".join([printable(self.opening), *rows, *map(printable, self.closing)])


def worlds_section(report: Report) -> Section | None:
    worlds, iteration_s = report.worlds, report.iteration_s
    if len(worlds) < 2:
        return None
    about = f"What follows is about {worlds[0].name}; --world chooses another."
    if iteration_s is None:
        listed = ", ".join(f"{w.name} ({plural(w.size, 'rank')})" for w in worlds[:SCREEN_ROWS])
        opening = (
            f"The job has {len(worlds):,} worlds, which were not seen to take turns: {listed}."
        )
        return Section("Worlds", opening, closing=[about])
    shown = sorted(worlds, key=lambda each: -(each.turn_s or 0))[:SCREEN_ROWS]
    cells = [
        [
            str(each.name),
            f"{each.size:,}",
            time_text(each.turn_s),
            share_text((each.turn_s or 0) / iteration_s),
            *map(time_text, (each.idle_s, each.turn_p50_s, each.turn_max_s)),
        ]
        for each in shown
    ]
    closing = [omitted_text(len(worlds) - len(shown), "world")] * (len(worlds) > len(shown))
    tail = max(worlds, key=lambda each: each.tail_s or 0)
    if (tail.tail_s or 0) >= _NOTABLE_SHARE * iteration_s:
        closing.append(
            f"Long tail: {plural(tail.long_turns or 0, 'turn')} of {tail.name} took over twice the "
            f"median, while the other worlds were idle. That costs {time_text(tail.tail_s)} per "
            "iteration."
        )
    return Section(
        "Worlds",
        f"An iteration takes {time_text(iteration_s)}, in which {len(worlds):,} worlds take turns "
        f"({plural(report.iterations or 0, 'iteration')}).",
        ["world", "ranks", "turn", "share", "idle", "median turn", "longest turn"],
        cells,
        [*closing, about],
    )


def attempts_section(
    rows: Sequence[AttemptRow], goodput: float | None, repeated_hosts: Sequence[str]
) -> Section | None:
    if len(rows) < 2:
        return None
    fate = {"finished": "then finished", "running": "is running now"}.get(rows[-1].ended_by)
    failures = {1: "once", 2: "twice"}.get(count := len(rows) - bool(fate), f"{count:,} times")
    verb = "stopped" if any(row.ended_by == "unknown" for row in rows) else "failed"
    opening = f"The job {verb} {failures}{f', and {fate}' if fate else ''}."
    if goodput is not None:
        opening += f" Goodput is {share_text(goodput)}: that much of its wall time was in steps."
    shown = rows[-SCREEN_ROWS:]
    cells = [
        [
            str(row.attempt),
            "-" if row.steps is None else f"{row.steps:,}",
            *map(time_text, (row.duration_s, row.restart_s)),
            row.ended_by,
            " ".join(filter(None, [row.world, ranks_text(row.ranks)])) if row.ranks else "-",
            hosts_text(row.hosts) or "-",
        ]
        for row in shown
    ]
    closing = [f"Attempt {row.attempt}: {row.message}" for row in shown if row.message][
        -_INCIDENTS:
    ]
    closing += [omitted_text(len(rows) - len(shown), "attempt")] * (len(rows) > len(shown))
    if repeated_hosts:
        closing.append(f"More than one attempt was ended from {hosts_text(repeated_hosts)}.")
    head = ["attempt", "steps", "took", "restart", "ended by", "at fault", "host"]
    return Section("Attempts", opening, head, cells, closing)


def history_section(report: Report) -> Section | None:
    """Where the record is whole, the slowdowns say all that its history could."""
    if not (history := report.history) or not report.dropped:
        return None
    full = f"Steps {history.first_full_step:,}-{history.steps - 1:,} are on record in full"
    if not history.is_whole:
        return Section("History", "Only the newest steps are on record, and none of the rest.")
    earlier = [each for each in history.incidents if each.first_step < history.first_full_step]
    times_s = [each.step_s for each in history.step_times]
    opening = (
        f"{full}, and the earlier ones as a summary. Over the run, step time was between "
        f"{time_text(min(times_s))} and {time_text(max(times_s))}."
    )
    closing = [line for each in earlier[:_INCIDENTS] for line in _incident_lines(each)]
    if len(earlier) > _INCIDENTS:
        closing.append(omitted_text(len(earlier) - _INCIDENTS, "incident"))
    return Section("History", opening, closing=closing or ["There was no incident before those."])


def incident_text(incident: Incident) -> str:
    first, last = incident.first_step, incident.last_step
    steps = f"step {first:,}" if first == last else f"steps {first:,}-{last:,}"
    what = {"compute": "all ranks' compute", "communication": "communication", None: "long steps"}
    who = what[incident.part]
    if incident.ranks:
        who = f"{ranks_text(incident.ranks)} ({hosts_text(incident.hosts)})"
    times = f", {incident.times:,} times" * (incident.times > 1)
    return f"Incident: {time_text(incident.lost_s)} was lost to {who} in {steps}{times}."


def _incident_lines(incident: Incident) -> Iterator[str]:
    yield incident_text(incident)
    if incident.function == "<module>":
        yield f"  Cause: most of that is in {incident.site}."
    elif incident.site:
        yield f"  Cause: most of that is in {incident.function} ({incident.site})."


def kinds_section(report: Report) -> Section | None:
    if not report.step_kinds:
        return None
    cells = [
        [
            each.name,
            f"{each.count:,}",
            *map(time_text, (each.p50_s, each.p90_s, each.p99_s)),
            share_text(each.communication_share),
            "-"
            if each.straggler is None
            else f"rank {each.straggler}, {time_text(each.straggler_delay_s)} late",
        ]
        for each in report.step_kinds
    ]
    head = ["kind", "steps", "p50", "p90", "p99", "communication", "straggler"]
    opening = f"The steps are of {plural(len(cells), 'kind')}. Their times are without idle time."
    return Section("Kinds of step", opening, head, cells)


def sections_of(report: Report) -> list[Section]:
    """All but the worlds, which come before the rest of a report."""
    attempts = attempts_section(report.attempts, report.goodput, report.repeated_hosts)
    return list(filter(None, [kinds_section(report), history_section(report), attempts]))
