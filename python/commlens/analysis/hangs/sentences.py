"""Puts the cause of a hang, a mismatch or a death into the sentence that opens its finding."""

from commlens.analysis.hangs.causes import Cause
from commlens.analysis.hangs.deaths import Order
from commlens.analysis.hangs.desyncs import Desync
from commlens.analysis.hangs.findings import Link, Place
from commlens.analysis.hangs.job import Job, Row
from commlens.analysis.hangs.mismatches import Mismatch
from commlens.analysis.hangs.unmatched import Unmatched
from commlens.record.layout import Pause
from commlens.record.purposes import call_text
from commlens.record.set_up import DESTROY, INIT, NEW_GROUP
from commlens.tables.process import ProcessState
from commlens.wording import hosts_text, plural, ranks_text, signal_text, size_text, time_text

SIDES = 4  # of a mismatch, that fit in a sentence
_MOST_IN_CYCLE = 8  # ranks that are listed; a longer cycle is shown by its ends
_ERROR_CHARACTERS = 300  # enough for the first line of Gloo's and NCCL's errors
_NOUNS = {"op": "the op", "reduce_op": "the reduce op"}


def op_text(op: Row | Place, *, with_site: bool = True) -> str:
    """As in "all_reduce #8 on default at train.py:27"."""
    number = "" if op.seq is None else f" #{op.seq}"
    peer = "any rank" if op.peer is None else f"rank {op.peer}"
    way = {"send": f" to {peer}", "recv": f" from {peer}"}.get(op.op, "")
    named = f"{op.op}{number}{way} on {op.group or 'an unknown group'}"
    named = op.op if op.op in (INIT, NEW_GROUP, DESTROY) else named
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
    """The `message` of a finding."""
    if not cause.ranks and cause.may_wait_unseen:
        return _unseen(job, cause)
    sentence = {
        "mismatch": _mismatch,
        "dead": _dead,
        "missing": _missing,
        "stalled": _stalled,
        "deadlock": _deadlock,
        "failed": _failed,
    }[cause.kind](job, cause)
    if hosts := job.whole_hosts(cause.ranks) if not cause.between else None:
        named = ranks_text(cause.ranks)
        whole = f" (all of {hosts_text(hosts)})" if len(cause.ranks) > 1 else ""
        if sentence.startswith(f"{named} "):
            sentence = sentence.replace(named, named + whole, 1)
    unseen = f" {_unseen(job, cause)}" if cause.may_wait_unseen else ""
    return f"{sentence[0].upper()}{sentence[1:]}.{_functions(job, cause)}{unseen}"


def _functions(job: Job, cause: Cause) -> str:
    """Says which of the user's functions each side is in, where their stacks part."""
    sides = list(cause.mismatch.sides.values()) if cause.mismatch else cause.cycle_sides
    stacks = [job.stack_of(rows[0]) for rows in sides[:SIDES]]
    paths = [[s.frames[place] for place in reversed(s.user_frames)] for s in stacks if s]
    if len(paths) < max(len(stacks), 2) or not all(paths):
        return ""
    shared = set.intersection(*({frame.name for frame in path} for path in paths))
    frames = [next((f for f in path if f.name not in shared), path[-1]) for path in paths]
    if len({frame.name for frame in frames}) < 2:
        return ""
    first, *others = (
        (
            _ranks_of(rows),
            f"the top level of {f.short_file}" if f.name == "<module>" else f"{f.name}()",
        )
        for rows, f in zip(sides, frames, strict=False)
    )
    rest = "".join(f", and {ranks_text(ranks)} in {name}" for ranks, name in others)
    return f" {subject(first[0], 'was', 'were').capitalize()} in {first[1]}{rest}."


def _unseen(job: Job, cause: Cause) -> str:
    assert cause.row is not None
    ranks = cause.may_wait_unseen
    ways = " or ".join(job.tables.unseen_ways(job.processes[rank] for rank in ranks))
    op = (
        "it either"
        if cause.ranks
        else op_text(cause.row)
        if cause.gpu_is_behind
        else _wanted(cause.row)
    )
    return (
        f"{subject(ranks, 'has', 'have').capitalize()} not reached {op}, but may be waiting in "
        f"communication that commlens can't see, through {ways}."
    )


def describe_unmatched(unmatched: Unmatched) -> str:
    more = f", and {plural(unmatched.count - 1, 'more op')} after it" if unmatched.count > 1 else ""
    never = "receiving it" if unmatched.row.is_message else "running it"
    return (
        f"{ranks_text(unmatched.launched).capitalize()} launched {op_text(unmatched.row)}{more}, "
        f"but {ranks_text(unmatched.absent)} exited without {never}."
    )


def describe_stuck(ranks: list[int], idle_s: float) -> str:
    still = subject(ranks, "is", "are").capitalize()
    return (
        f"{still} still running {time_text(idle_s)} after the last op, and the others have exited."
    )


def subject(ranks: list[int], one: str, many: str | None = None) -> str:
    return f"{ranks_text(ranks)} {one if len(ranks) == 1 else many or one}"


def _mismatch(job: Job, cause: Cause) -> str:
    mismatch, row = cause.mismatch, cause.row
    assert mismatch is not None and row is not None
    if mismatch.field in ("order", "thread"):
        return _reordered(job, mismatch, row)
    if cause.desync:
        return _desync(job, cause.desync)
    if mismatch.field == "module":
        return _modules(job, mismatch, row)
    sides = "; ".join(
        _side(job, value, rows, mismatch.rows[-1] if rows[0] is row else row)
        for value, rows in list(mismatch.sides.items())[:SIDES]
    )
    where = op_text(row, with_site=False)
    if mismatch.field == "op":
        where = f"collective #{row.seq} on {row.group}"
    tied = len(cause.ranks) == len(mismatch.rows) > 1
    who = (
        subject(cause.ranks, "disagree on")
        if tied
        else subject(cause.ranks, "differs in", "differ in")
    )
    noun = _NOUNS.get(mismatch.field, f"the {mismatch.field}")
    least = "at least " * bool(job.tables.left_out)
    again = f" ({least}{mismatch.count:,} ops differ so)" if mismatch.count > 1 else ""
    return f"{who} {noun} of {where}: {sides}{again}"


def _modules(job: Job, mismatch: Mismatch, row: Row) -> str:
    sides = "; ".join(
        f"{ranks_text(_ranks_of(rows))} ran {call_text(row.op, r.purpose, r.module, r.where)}"
        for rows in list(mismatch.sides.values())[:SIDES]
        for r in rows[:1]
    )
    least = "at least " * bool(job.tables.left_out)
    again = f". The ranks differ so in {least}{mismatch.count:,} ops" * (mismatch.count > 1)
    return (
        f"collective #{row.seq} on {row.group} mixes different tensors, whose sizes fit: "
        f"{sides}{again}"
    )


def _ranks_of(rows: list[Row]) -> list[int]:
    return sorted({row.rank for row in rows})


def _side(job: Job, value: str, rows: list[Row], other: Row) -> str:
    row = rows[0]
    value = call_text(value, row.purpose, row.module, row.where)
    called = f" (called from {caller})" if (caller := _parting_line(job, row, other)) else ""
    return f"{subject(_ranks_of(rows), 'has', 'have')} {value}{called}"


def _parting_line(job: Job, row: Row, other: Row) -> str | None:
    """The user's line at which one op's stack parts from another's, unless that is its own line."""
    ours, theirs = (
        [stack.frames[place] for place in stack.user_frames]
        if (stack := job.stack_of(each))
        else []
        for each in (row, other)
    )
    # Ranks that were started in different ways differ in their outermost frames.
    for depth, mine in reversed(list(enumerate(ours))):
        twins = [
            each
            for each in theirs
            if each.function == mine.function and each.short_file == mine.short_file
        ]
        if twins and all(each.line != mine.line for each in twins):
            return mine.short_site if depth else None
    return None


def _call(job: Job, row: Row, other: Row) -> str:
    """With as much as it takes to tell it from the other."""
    text = call_text(row.op, row.purpose, row.module, row.where)
    if caller := _parting_line(job, row, other):
        return f"{text} (called from {caller})"
    if row.stack_id == other.stack_id and row.size_bytes != other.size_bytes:
        return text.replace(row.op, f"{row.op} of {size_text(row.size_bytes)}", 1)
    return text


def _reordered(job: Job, mismatch: Mismatch, row: Row) -> str:
    sides = list(mismatch.sides.values())[:SIDES]
    calls = "; ".join(
        f"{ranks_text(_ranks_of(rows))} ran {_call(job, rows[0], sides[index == 0][0])}"
        for index, rows in enumerate(sides)
    )
    what = "two threads issue ops" if mismatch.field == "thread" else "ranks make their calls"
    return f"{what} on {row.group} in different orders. As collective #{row.seq}, {calls}"


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")


def _desync(job: Job, desync: Desync) -> str:
    short, long = (ranks_text(_ranks_of(rows)) for rows in (desync.short, desync.long))
    counted, next_call = (
        _call(job, desync.long[0], desync.short[0]),
        _call(job, desync.short[0], desync.long[0]),
    )
    if desync.long[0].purpose == "ddp_bucket" and (stack := job.stack_of(desync.long[0])):
        counted = f"the backward at {stack.where}"
    (fewer, more), ops = desync.counts, plural(desync.left_out or 1, "op")
    usual = f" (usually {desync.usual:,})" if desync.usual and fewer else ""
    if desync.new_side is desync.short and desync.at_fault == [0]:
        told = f"{short} alone ran {next_call}, where {long} ran {counted}"
        if fewer > 1 and not desync.ran_forward:
            told += f"; rank 0 ran that {_times(fewer)}, and the others {_times(more)}"
    elif desync.at_fault == _ranks_of(desync.long) and not fewer:
        ran = f"ran {ops} too many," if desync.left_out else "alone ran"
        told = f"{long} {ran} {counted}, where {short} ran {next_call}"
    elif desync.at_fault == _ranks_of(desync.long):
        told = f"{long} ran {counted} {_times(more)}, and {short} ran it {_times(fewer)}{usual}"
        told += f" before going on to {next_call}"
    elif fewer:
        told = f"{short} ran {counted} {_times(fewer)}, and {long} ran it {_times(more)}{usual}"
        told += f"; {short} then went on to {next_call}"
    else:
        told = f"{short} left out {ops}, {counted}, which {long} ran, and went on to {next_call}"
    if desync.agreed is None:
        return told
    agreed, step = desync.agreed, job.step_of(desync.agreed)
    during = "" if step is None else f", in step {step}"
    if not job.has_step_marks:  # inferred steps are not to be trusted around a desync
        during = (
            "" if desync.rounds is None else f", in iteration {desync.rounds} of the outer loop"
        )
    return f"{told}. The desync begins after collective #{agreed.seq} on {agreed.group}{during}"


def _dead(job: Job, cause: Cause) -> str:
    process = job.processes[cause.ranks[0]]
    if process.state is ProcessState.EXITED:
        fate = subject(cause.ranks, f"exited with status {process.exit_code}")
    elif process.is_silent and cause.suspected:
        fate = subject(cause.ranks, "stopped updating the heartbeat")
        if len(cause.ranks) == len(job.processes):
            return f"{fate}, all at once: the job was ended, or its file system has stalled"
        return f"{fate}{_when(cause)}"
    else:
        signals = {job.processes[rank].signal for rank in cause.ranks}
        by = f" by {signal_text(process.signal)}" if process.signal and len(signals) == 1 else ""
        fate = subject(cause.ranks, "was killed", "were killed") + by
        if cause.order is Order.UNKNOWN:
            return (
                f"{fate}, and the records can't tell which died first. A scheduler or a user may "
                "have ended them all, or a launcher the rest after one had died"
            )
    where = f" (pid {process.pid} on {process.host})" if len(cause.ranks) == 1 else ""
    if cause.order is Order.JUST_FIRST:
        return (
            f"{fate}{where}{_when(cause)}. Other ranks were killed just after, so the whole job "
            "may have been ended from outside"
        )
    return f"{fate}{where}{_when(cause)}"


def _when(cause: Cause) -> str:
    if cause.pending is None or cause.row is None:
        return ""
    absent = any(rank in cause.pending.absent for rank in cause.ranks)
    return f" {'before reaching' if absent else 'during'} {_wanted(cause.row)}"


def _wanted(row: Row) -> str:
    """What the absent rank should have run."""
    if not row.is_message:
        return op_text(row)
    other = "send" if row.op == "recv" else "recv"
    return f"the {other} for rank {row.rank}'s {op_text(row)}"


def _missing(job: Job, cause: Cause) -> str:
    assert cause.row is not None and cause.pending is not None
    ranks, wanted = cause.ranks, _wanted(cause.row)
    state, has = job.state(ranks[0]), "has" if len(ranks) == 1 else "have"
    lost = cause.row.status == "failed" and not cause.row.timed_out
    if lost and state is ProcessState.SAVED and job.is_cut_short(ranks[0]):
        return (
            f"{ranks_text(ranks)} may have died: the copy here ends just before "
            f"{op_text(cause.row)} failed on other ranks"
        )
    if state is ProcessState.NO_RECORD:
        if ranks[0] in cause.pending.hidden:
            rest = (
                "failed here, as it does when a peer dies" if lost else "has all other ranks in it"
            )
            return (
                f"{ranks_text(ranks)} took part earlier but {has} no record here, and "
                f"{op_text(cause.row)} {rest}"
            )
        if cause.row.timed_out:
            waiters = ranks_text(sorted(cause.pending.waiters))
            timeout = f"{waiters} timed out in {op_text(cause.row)}"
            return f"{subject(ranks, 'is', 'are')} silent, while {timeout}"
        return f"{ranks_text(ranks)} left no record, so probably never reached {wanted}, or any op"
    if job.processes[ranks[0]].pause is Pause.NOW:
        return (
            f"{ranks_text(ranks)} {has} recording disabled, and all other ranks have reached "
            f"{op_text(cause.row)}"
        )
    if ranks[0] in cause.pending.inside:
        return f"{ranks_text(ranks)} reached {wanted} only after it had failed"
    if (
        (last := job.processes[ranks[0]].set_up.last)
        and last.op == DESTROY
        and not job.has_ended(ranks[0])
    ):
        where = call_text(DESTROY, None, None, last.stack.where if last.stack else None)
        return f"{ranks_text(ranks)} went on to {where} without reaching {wanted}"
    if state is ProcessState.EXITED and not job.has_crashed(ranks[0]):
        return f"{ranks_text(ranks)} exited without reaching {wanted}"
    if job.has_ended(ranks[0]):
        return f"{ranks_text(ranks)} never reached {wanted}, though alive until the job was ended"
    if state is ProcessState.SAVED:
        count = job.launched_in(cause.row.sequence_key).get(ranks[0])
        if count and not cause.row.is_message and ranks[0] not in job.last_rows:
            only = f"had launched only {plural(count, 'op')} there, and had not reached {wanted}"
            return f"{ranks_text(ranks)} {only}"
        return f"{ranks_text(ranks)} had not reached {wanted}"
    how = "alive, but" if state is ProcessState.RUNNING else "stopped by a signal or debugger, and"
    return f"{subject(ranks, 'is', 'are')} {how} {has} not reached {wanted}"


def _stalled(job: Job, cause: Cause) -> str:
    assert cause.row is not None
    ranks, pending = cause.ranks, cause.pending
    if cause.between:
        return _network(cause)
    op = op_text(
        cause.row
        if cause.row.rank in ranks or not pending
        else pending.inside.get(ranks[0], cause.row)
    )
    link = f": {link_text(cause.link)}" if cause.link else ""
    if job.state(ranks[0]) is ProcessState.STOPPED:
        return f"{subject(ranks, 'is', 'are')} stopped by a signal or debugger in {op}"
    if pending and job.is_cut_short(ranks[0]):
        return _missing(job, cause)
    if (
        cause.gpu_is_behind
        and cause.row.rank not in ranks
        and pending
        and ranks[0] in pending.absent
    ):
        waits = subject(ranks, "waits", "wait")
        return f"{waits} for a GPU that is stuck in earlier work, short of {_wanted(cause.row)}"
    if cause.gpu_is_behind or not pending:
        return f"{ranks_text(ranks)} launched {op}, but the GPU is stuck in earlier work"
    if pending.finished:
        return f"{subject(ranks, 'is', 'are')} stalled in {op}, which other ranks finished{link}"
    if cause.row.group_size is None:
        return f"{subject(ranks, 'is', 'are')} stalled in {op}, whose other ranks are not known"
    return f"all ranks have reached {op}, but it does not end{link}"


def _network(cause: Cause) -> str:
    assert cause.row is not None
    if cause.ranks:
        return (
            f"the network has cut {cause.between[0]} off ({ranks_text(cause.ranks)}): it is the "
            f"one host in all {len(cause.nodes):,} ops that don't end, such as {op_text(cause.row)}"
        )
    return (
        f"all ranks have reached {op_text(cause.row)}, but it does not end, which points to the "
        f"network between {hosts_text(cause.between)}. The records can't tell which host it is"
    )


def _deadlock(_: Job, cause: Cause) -> str:
    ranks = [actor.rank for actor in cause.cycle]
    cycle = ranks if len(ranks) <= _MOST_IN_CYCLE else [*ranks[:4], None, *ranks[-2:]]
    arrows = " -> ".join("..." if rank is None else str(rank) for rank in [*cycle, cycle[0]])
    assert cause.row is not None
    if set(ranks) <= set(cause.ranks):
        return f"{ranks_text(cause.ranks)} wait for each other in different ops: {arrows}"
    return (
        f"{ranks_text(cause.ranks)} went on to {op_text(cause.row)} while others wait elsewhere, "
        f"which makes a cycle: {arrows}"
    )


def error_text(error: str | None) -> str:
    return (error or "no error was recorded").partition("\n")[0][:_ERROR_CHARACTERS].rstrip(".")


def _failed(_: Job, cause: Cause) -> str:
    assert cause.row is not None
    error = error_text(cause.row.error)
    return f"on {ranks_text(cause.ranks)}, {op_text(cause.row)} failed: {error}"
