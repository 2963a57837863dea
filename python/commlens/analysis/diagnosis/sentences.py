"""A cause in a sentence."""

from commlens.analysis.diagnosis.causes import Cause
from commlens.analysis.diagnosis.findings import Link, Place
from commlens.analysis.diagnosis.job import Job, Row
from commlens.analysis.diagnosis.mismatches import Mismatch
from commlens.analysis.diagnosis.unmatched import Unmatched
from commlens.record.layout import Pause
from commlens.record.purposes import call_text
from commlens.tables.job import Life
from commlens.wording import plural, ranks_text, time_text

_SIDES = 4
_NOUNS = {"op": "the op", "reduce_op": "the reduce op"}


def op_text(op: Row | Place, *, with_site: bool = True) -> str:
    """As in "all_reduce #8 on default at train.py:27"."""
    number = "" if op.seq is None else f" #{op.seq}"
    peer = "any rank" if op.peer is None else f"rank {op.peer}"
    way = {"send": f" to {peer}", "recv": f" from {peer}"}.get(op.op, "")
    named = f"{op.op}{number}{way} on {op.group or 'an unknown group'}"
    return call_text(named, op.purpose, op.module, op.where) if with_site else named


def link_text(link: Link) -> str:
    if link.direction is None:
        return f"NCCL's channel {link.channel} on rank {link.rank} never stopped"
    return f"on NCCL's channel {link.channel}, rank {link.rank} had {progress_text(link)}"


def progress_text(link: Link) -> str:
    peer = f"NCCL's rank {link.nccl_peer}" if link.peer is None else f"rank {link.peer}"
    moved = "sent {} steps to" if link.direction == "send" else "received {} steps from"
    cause = f", and was waiting for the {link.waiting_for}" if link.waiting_for else ""
    steps = moved.format(f"{link.steps_done} of {link.steps}")
    return f"{steps} {peer}{cause}"


def describe(job: Job, cause: Cause) -> str:
    sentence = {
        "mismatch": _mismatch,
        "dead": _dead,
        "missing": _missing,
        "stalled": _stalled,
        "deadlock": _deadlock,
        "failed": _failed,
    }[cause.kind](job, cause)
    return f"{sentence[0].upper()}{sentence[1:]}."


def describe_unmatched(unmatched: Unmatched) -> str:
    more = f", and {plural(unmatched.count - 1, 'more op')} after it" if unmatched.count > 1 else ""
    never = "receiving it" if unmatched.row.is_message else "running it"
    return (
        f"{ranks_text(unmatched.launched).capitalize()} launched {op_text(unmatched.row)}{more}, "
        f"but {ranks_text(unmatched.absent)} exited without {never}."
    )


def describe_stuck(ranks: list[int], idle_s: float) -> str:
    still = _subject(ranks, "is", "are").capitalize()
    return (
        f"{still} still running {time_text(idle_s)} after the last op, and the others have exited."
    )


def _subject(ranks: list[int], one: str, many: str | None = None) -> str:
    return f"{ranks_text(ranks)} {one if len(ranks) == 1 else many or one}"


def _mismatch(_: Job, cause: Cause) -> str:
    mismatch, row = cause.mismatch, cause.row
    assert mismatch is not None and row is not None
    sides = "; ".join(_side(mismatch, *side) for side in list(mismatch.sides.items())[:_SIDES])
    if cause.shift:
        ops = plural(abs(cause.shift), "op")
        slip = f"left out {ops}" if cause.shift > 0 else f"ran {ops} too many"
        return (
            f"{ranks_text(cause.ranks)} {slip} at {op_text(row, with_site=False)}, so later ops "
            f"were paired wrongly: {sides}"
        )
    where = op_text(row, with_site=False)
    if mismatch.field == "op":
        where = f"collective #{row.seq} on {row.group}"
    tied = len(cause.ranks) == len(mismatch.rows) > 1
    who = (
        _subject(cause.ranks, "disagree on")
        if tied
        else _subject(cause.ranks, "differs in", "differ in")
    )
    noun = _NOUNS.get(mismatch.field, f"the {mismatch.field}")
    again = f" ({mismatch.count:,} ops differ so)" if mismatch.count > 1 else ""
    return f"{who} {noun} of {where}: {sides}{again}"


def _side(mismatch: Mismatch, value: str, rows: list[Row]) -> str:
    ranks = sorted(row.rank for row in rows)
    row = rows[0]
    if mismatch.field == "site":
        return f"{ranks_text(ranks)} came from {row.where or 'an unknown line'}"
    return (
        f"{_subject(ranks, 'has', 'have')} {call_text(value, row.purpose, row.module, row.where)}"
    )


def _dead(job: Job, cause: Cause) -> str:
    process = job.processes[cause.ranks[0]]
    if process.life is Life.EXITED:
        fate = _subject(cause.ranks, f"exited with status {process.exit_code}")
    elif len(cause.ranks) == len(job.processes) > 1:
        return (
            f"{ranks_text(cause.ranks)} were killed together, as by a scheduler or a user, while "
            "none had long been waiting"
        )
    else:
        fate = _subject(cause.ranks, "was killed", "were killed")
    where = f" (pid {process.pid} on {process.host})" if len(cause.ranks) == 1 else ""
    if cause.suspected:
        where += ", just before the others"
    if cause.pending is None or cause.row is None:
        return f"{fate}{where}"
    absent = any(rank in cause.pending.absent for rank in cause.ranks)
    return f"{fate}{where} {'before it came to' if absent else 'during'} {_wanted(cause.row)}"


def _wanted(row: Row) -> str:
    """What the absent rank should have run."""
    if not row.is_message:
        return op_text(row)
    other = "send" if row.op == "recv" else "recv"
    return f"the {other} for rank {row.rank}'s {op_text(row)}"


def _missing(job: Job, cause: Cause) -> str:
    assert cause.row is not None and cause.pending is not None
    ranks, wanted = cause.ranks, _wanted(cause.row)
    life, has = job.life(ranks[0]), "has" if len(ranks) == 1 else "have"
    if life is Life.NO_RECORD:
        if ranks[0] in cause.pending.hidden:
            return (
                f"{ranks_text(ranks)} took part earlier but {has} no record here, and all other "
                f"ranks have come to {op_text(cause.row)}"
            )
        return f"{ranks_text(ranks)} left no record, so probably never came to {wanted}, or any op"
    if job.processes[ranks[0]].pause is Pause.NOW:
        return (
            f"{ranks_text(ranks)} {has} recording disabled, and all other ranks have come to "
            f"{op_text(cause.row)}"
        )
    if ranks[0] in cause.pending.inside:
        return f"{ranks_text(ranks)} came to {wanted} only after it had failed"
    if life is Life.EXITED and not job.has_crashed(ranks[0]):
        return f"{ranks_text(ranks)} exited without coming to {wanted}"
    if job.has_ended(ranks[0]):
        return f"{ranks_text(ranks)} never came to {wanted}, though alive until the job was ended"
    if life is Life.SAVED:
        return f"{ranks_text(ranks)} had not come to {wanted}"
    state = "alive, but" if life is Life.RUNNING else "stopped by a signal or debugger, and"
    return f"{_subject(ranks, 'is', 'are')} {state} {has} not come to {wanted}"


def _stalled(job: Job, cause: Cause) -> str:
    assert cause.row is not None and cause.pending is not None
    ranks, pending = cause.ranks, cause.pending
    op = op_text(pending.inside.get(ranks[0], cause.row))
    link = f": {link_text(cause.link)}" if cause.link else ""
    if job.life(ranks[0]) is Life.STOPPED:
        return f"{_subject(ranks, 'is', 'are')} stopped by a signal or debugger in {op}"
    if pending.blocked_on:
        return f"{ranks_text(ranks)} launched {op}, but the GPU is stuck in earlier work"
    if pending.finished:
        return f"{_subject(ranks, 'is', 'are')} stalled in {op}, which other ranks finished{link}"
    return f"all ranks have come to {op}, but it does not end{link}"


def _deadlock(_: Job, cause: Cause) -> str:
    cycle = cause.cycle if len(cause.cycle) <= 8 else [*cause.cycle[:4], None, *cause.cycle[-2:]]
    arrows = " -> ".join("..." if rank is None else str(rank) for rank in [*cycle, cycle[0]])
    assert cause.row is not None
    if set(cause.cycle) <= set(cause.ranks):
        return f"{ranks_text(cause.ranks)} wait for each other in different ops: {arrows}"
    return (
        f"{ranks_text(cause.ranks)} went on to {op_text(cause.row)} while others wait elsewhere, "
        f"which makes a cycle: {arrows}"
    )


def _failed(_: Job, cause: Cause) -> str:
    assert cause.row is not None
    error = (cause.row.error or "no error was recorded").partition("\n")[0][:300].rstrip(".")
    return f"on {ranks_text(cause.ranks)}, {op_text(cause.row)} failed: {error}"
