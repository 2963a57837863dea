"""Puts an exception first, where one has taken a rank out of its loop."""

import dataclasses
import os
from collections import defaultdict

import polars as pl

from commlens.analysis.hangs.findings import Advice, Finding, RaisedException, advice_fields
from commlens.analysis.hangs.job import Job
from commlens.analysis.hangs.sentences import SIDES, op_text, subject
from commlens.tables.process import ProcessState

_NAMES = ["exception_type", "exception_site", "exception_function"]


def with_exception(job: Job, finding: Finding) -> Finding:
    """Where ranks disagree, the exception says which side is at fault. Otherwise it says why."""
    is_dispute = finding.kind in ("mismatch", "deadlock")
    if not is_dispute and finding.kind not in ("missing", "dead", "stuck"):
        return finding
    places = (finding.sides or finding.waits) if is_dispute else ()
    parties = {*finding.ranks, *(rank for place in places for rank in place.ranks)}
    raised = _exceptions_of(job, parties & job.processes.keys(), finding)
    by_exception = defaultdict(list)
    for rank, exception in sorted(raised.items()):
        by_exception[exception].append(rank)
    # A job can run as a whole inside a handler, as after a checkpoint that was not there.
    if not raised or (is_dispute and list(map(len, by_exception.values())) == [len(parties)]):
        return finding
    first, ranks = next(iter(by_exception)), tuple(sorted(raised))
    told = " ".join(_sentence(job, *each) for each in list(by_exception.items())[:SIDES])
    has_exited = job.state(ranks[0]) is ProcessState.EXITED and finding.kind == "dead"
    changes = {"exception": first, **advice_fields(_advice(first, has_exited=has_exited))}
    if not is_dispute:
        return dataclasses.replace(finding, message=f"{told} {finding.message}", **changes)
    ours = [place for place in places if place.ranks[0] in raised]
    theirs = [place for place in places if place.ranks[0] not in raised]
    if ours and theirs:
        told += (
            f" The handler launched {op_text(ours[0])}, while "
            f"{subject(list(theirs[0].ranks), 'was', 'were')} in {op_text(theirs[0])}."
        )
    return dataclasses.replace(
        finding,
        ranks=ranks,
        suspects=(),
        message=told,
        state=job.state(ranks[0]),
        waiting=tuple(sorted({*finding.waiting, *finding.held_up} - set(ranks))),
        **changes,
    )


def _exceptions_of(job: Job, ranks: set[int], finding: Finding) -> dict[int, RaisedException]:
    """Leaves out those that follow from a failed op, and those under which a rank has worked on."""
    noted = {rank: note for rank in ranks if (note := job.processes[rank].exception)}
    if not noted and job.tables.calls["exception_type"].is_null().all():
        return {}
    indexes = job.events.filter(pl.col("rank").is_in(ranks))["index"]
    names = ["rank", "group", "seq", "status", "timing", "launch_ns", *_NAMES]
    events = job.tables.events(names, indexes).partition_by("rank", as_dict=True)
    seqs = {rank: (place.group, place.seq) for place in finding.sides for rank in place.ranks}
    raised = {}
    for rank in ranks:
        own = events.get((rank,), job.tables.events(names, slice(0)))
        if exception := _at_op(own, seqs.get(rank)) or _as_noted(job, rank, own, finding):
            raised[rank] = exception
    return raised


def _at_op(
    events: pl.DataFrame, place: tuple[str | None, int | None] | None
) -> RaisedException | None:
    """Of the op at which the ranks differ, or else of the last before anything failed."""
    last = pl.col("status") == "failed"
    if place is not None:
        last = pl.col("group").eq_missing(place[0]) & pl.col("seq").eq_missing(place[1])
    events = events.filter(last.cum_sum().shift(fill_value=0) == 0)
    if events.is_empty() or events["exception_type"][-1] is None:
        return None
    exception = RaisedException(*events.select(_NAMES).row(-1))
    # An op of which only the launch is known is ok from the start.
    done = events[:-1].filter(pl.col("timing") != "launch", status="ok").tail(1)
    return None if dataclasses.astuple(exception) in done.select(_NAMES).rows() else exception


def _as_noted(
    job: Job, rank: int, events: pl.DataFrame, finding: Finding
) -> RaisedException | None:
    process = job.processes[rank]
    if (note := process.exception) is None:
        return None
    has_finished = process.state is ProcessState.EXITED and not process.exit_code
    went_on = (events["launch_ns"] > note.seen_ns).any()
    # Of ranks that disagree, one may raise because of that.
    follows = "failed" in events["status"].tail(1) or finding.kind == "mismatch"
    was_in_it = (note.type, note.site, note.function) in events.select(_NAMES).tail(1).rows()
    if has_finished or went_on or follows or was_in_it:
        return None
    return RaisedException(note.type, note.site, note.function)


def _line_of(exception: RaisedException) -> str:
    return os.path.basename(exception.site or "an unknown line")


def _sentence(job: Job, exception: RaisedException, ranks: list[int]) -> str:
    note = job.processes[ranks[0]].exception
    if note and note.is_fatal and (note.type, note.site) == (exception.type, exception.site):
        who = subject(ranks, "was ended by", "were ended by")
    elif job.has_ended(ranks[0]):
        who = subject(ranks, "was handling", "were handling")
    else:
        who = subject(ranks, "is handling", "are handling")
    inside = f" in {exception.function}" if exception.function not in (None, "<module>") else ""
    article = "an" if exception.type[:1] in "AEIO" else "a"
    return (
        f"{who.capitalize()} {article} {exception.type}, raised{inside} at {_line_of(exception)}."
    )


def _advice(exception: RaisedException, *, has_exited: bool) -> Advice:
    fix = f"Fix what raises at {_line_of(exception)}."
    if has_exited:
        return Advice("The exception ended the rank.", f"{fix} The rank's log has its message.")
    return Advice(
        "The exception took the rank out of its loop, and Python prints no traceback until the "
        "`except`, `finally` or `with` block has ended.",
        f"{fix} Wait for no other rank in such a block, so that an error ends the job at once.",
    )
