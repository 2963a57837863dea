"""Puts a wait that leads out of a rank into words, with the cause and fix that follow from it."""

import itertools
import os

from commlens.analysis.hangs.findings import Advice, AwaitedProcess, OutsideWait
from commlens.analysis.hangs.job import Job
from commlens.analysis.hangs.outside_waits import FollowedWait, WaitKind
from commlens.record.layout import BlockedOn
from commlens.record.stacks import Stack, stack_of
from commlens.record.wait_notes import WaitNote
from commlens.wording import ranks_text, signal_text

_STATES = {
    "R": "running",
    "S": "sleeping",
    "D": "in uninterruptible sleep",
    "T": "stopped",
    "t": "stopped",
    "Z": "zombie",
}
_BLOCKED_ON = {
    BlockedOn.CHILD: "waiting for a child of its own",
    BlockedOn.FILE_LOCK: "waiting for the lock on {}",
    BlockedOn.STORE: "waiting in a store for {}",
    BlockedOn.READ: "reading from {}",
    BlockedOn.WRITE: "writing to {}",
    BlockedOn.POLL: "waiting for input",
    BlockedOn.THREAD_LOCK: "waiting for a lock",
    BlockedOn.SHARED_LOCK: "waiting for a lock that processes share",
}
_NOUNS = {
    WaitKind.CHILD: "child process",
    WaitKind.LOADER_WORKER: "DataLoader worker",
    WaitKind.POOL_WORKER: "pool worker",
}


def describe_wait(job: Job, rank: int, wait: FollowedWait) -> OutsideWait:
    """The wait as `check` gives it."""
    return OutsideWait(
        rank=rank,
        kind=wait.kind.value,
        message=f"{ranks_text([rank])} {_wait_text(job, rank, wait)}",
        target=wait.target,
        certain=wait.certain,
        processes=tuple(
            _describe_process(pid, note, _rank_of(job, rank, pid)) for pid, note in wait.reached
        ),
    )


def advise_on_wait(job: Job, rank: int, wait: FollowedWait) -> Advice:
    """The cause names the process at the end of the wait, and says only what was seen of it."""
    waits = f"{ranks_text([rank]).capitalize()} {_wait_text(job, rank, wait)}."
    if wait.kind is WaitKind.FILE_LOCK:
        return _of_lock(job, rank, waits, wait.pids)
    if wait.kind is WaitKind.STORE:
        return Advice(
            f"{waits} The key has not been set, or the store doesn't answer.",
            "Have the rank that sets the key do so before it waits for this one, and check that "
            "both use the same key.",
        )
    if wait.kind is WaitKind.CONNECTION:
        return Advice(waits, "Find out why that end sends nothing, and give the call a timeout.")
    if wait.all_idle:
        return Advice(
            f"{waits} Each waits for a task. So a task or its result may have been lost, as when "
            "a worker is killed and replaced.",
            "Look in dmesg for a worker that was killed for memory, and give the wait a timeout.",
        )
    ends = (note for _, note in wait.reached if note and note.blocked_on is not BlockedOn.CHILD)
    if (note := next(ends, None)) is None:
        return Advice(waits, "Find out why it does not end, and give the wait a timeout.")
    where = f", in {place}" if note.stack and (place := _place_text(note.stack)) else ""
    seen = f"{waits} Process {note.pid} {_state_text(note)}{where}."
    if note.blocked_on is BlockedOn.FILE_LOCK:
        return _of_lock(job, rank, seen, note.awaited)
    reason, fix = _reason_and_fix(note)
    return Advice(f"{seen} {reason}".rstrip(), fix)


def _reason_and_fix(note: WaitNote) -> tuple[str, str]:
    if note.state in ("T", "t"):
        return "", f"Resume it with `kill -CONT {note.pid}`, or detach the debugger that holds it."
    if note.state == "Z":
        return "", "Find out why it ended early, and have the wait check that it is still alive."
    if note.state == "D" and note.seen_ns > note.since_ns:
        return "That is a wait for a disk or a driver.", "Check that host's mounts and dmesg."
    if note.stack and note.stack.has_function("_finalize_join"):
        return (
            "It can't exit until what it has put in a queue has been taken out.",
            "Empty the queue before joining the process.",
        )
    if note.blocked_on is BlockedOn.WRITE and note.target.startswith("pipe:"):
        return "That pipe is full.", "Read its output while waiting, as communicate() does."
    if note.blocked_on is BlockedOn.THREAD_LOCK and note.forked:
        reason = "It was forked, and a fork copies locks without the threads that hold them."
        if note.threads == 1:
            reason = f"It has no other thread, so nothing can release that lock. {reason}"
        return (
            reason if note.threads == 1 else f"{reason} That may be why.",
            'Start it with the "spawn" or "forkserver" method, or let other threads finish before '
            "the fork.",
        )
    look = "" if note.stack else f" `py-spy dump --pid {note.pid}` shows a Python process's stack."
    return "", (
        f"Find out why it does not go on.{look} If it is meant to take this long, raise the "
        "process group's timeout."
    )


def _of_lock(job: Job, rank: int, seen: str, holders: tuple[int, ...]) -> Advice:
    for holder in (_rank_of(job, rank, pid) for pid in holders):
        if holder == rank:
            return Advice(
                f"{seen} The rank itself holds that lock.",
                "Release the lock before taking it again, or before waiting for one that needs it.",
            )
        row = None if holder is None else job.last_rows.get(holder)
        if row and row.status != "ok":
            return Advice(
                f"{seen} Rank {holder} holds that lock while it waits in {row.op}.",
                f"Release the lock before the {row.op}.",
            )
    if holders:
        return Advice(seen, f"Have process {holders[0]} release the lock, or use another file.")
    return Advice(
        f"{seen} No holder was seen on its host. It may be on another, or the file may be left "
        "over from a process that was killed.",
        "Look for the holder on the hosts that share the file. If there is none, delete the file.",
    )


def _wait_text(job: Job, rank: int, wait: FollowedWait) -> str:
    if wait.kind is WaitKind.STORE:
        return "waits in a store" + (f" for {wait.target}" if wait.target else "")
    if wait.kind is WaitKind.CONNECTION:
        return f"waits for data from {wait.target}"
    if wait.kind is WaitKind.FILE_LOCK:
        holders = [_who_text(pid, _rank_of(job, rank, pid)) for pid in wait.pids]
        held = f", held by {' and '.join(holders)}" if holders else ""
        return f"waits for {f'the lock on {wait.target}' if wait.target else 'a file lock'}{held}"
    verb, noun = "waits" if wait.certain else "may be waiting", _NOUNS[wait.kind]
    if len(wait.pids) == 1:
        return f"{verb} for its {noun} {wait.pids[0]}"
    return f"{verb} for one of {len(wait.pids):,} {noun}{'es' if noun.endswith('s') else 's'}"


def _who_text(pid: int, rank: int | None) -> str:
    return f"process {pid}" if rank is None else f"rank {rank} (pid {pid})"


def _rank_of(job: Job, beside: int, pid: int) -> int | None:
    """The rank that has this pid, on the host of the rank that it was seen from."""
    host = job.ranks_by_host[job.processes[beside].host]
    return next((rank for rank in (beside, *host) if job.processes[rank].pid == pid), None)


def _describe_process(pid: int, note: WaitNote | None, rank: int | None) -> AwaitedProcess:
    if note is None:
        return AwaitedProcess(pid, f"{_who_text(pid, rank)} was not looked at", rank=rank)
    stack = note.stack
    return AwaitedProcess(
        pid=pid,
        message=f"{_who_text(pid, rank)}, {note.name}, {_state_text(note)}",
        rank=rank,
        parent=note.parent or None,
        name=note.name,
        state=_STATES.get(note.state, note.state),
        blocked_on=note.blocked_on.name.lower() if note.blocked_on else None,
        target=note.target or None,
        for_s=(note.seen_ns - note.since_ns) / 1e9,
        frames=stack.texts if stack else None,
        outline=tuple(_since_the_fork(stack).outline()) if stack else (),
    )


def _state_text(note: WaitNote) -> str:
    if note.state == "Z":
        status = note.exit_status & 0xFFFF
        if os.WIFSIGNALED(status):
            return f"was killed by {signal_text(os.WTERMSIG(status))}"
        return f"has exited with status {os.WEXITSTATUS(status)}"
    state = f"is {_STATES.get(note.state, f'in state {note.state}')}"
    if note.blocked_on not in _BLOCKED_ON:
        return state
    kind = note.target.partition(":[")[0]  # as in "pipe:[1234]"
    target = f"a {kind}" if kind in ("pipe", "socket") else note.target or "a file"
    return f"{state}, {_BLOCKED_ON[note.blocked_on].format(target)}"


def _since_the_fork(stack: Stack) -> Stack:
    """A fork still has its parent's frames, from the one in multiprocessing that forked it."""
    own = itertools.takewhile(
        lambda frame: not (frame.library and frame.function == "_launch"), stack.frames
    )
    return stack_of(list(own) or stack.frames)


def _place_text(stack: Stack) -> str:
    """The innermost of the user's lines in a child's own frames, or else the innermost line."""
    own = _since_the_fork(stack)
    frame = own.frames[own.user_frames[0] if own.user_frames else 0]
    return f"{frame.function} ({frame.short_site})"
