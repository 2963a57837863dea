"""Follows a thread's wait out of its rank: to a child, a loader's worker, a file lock or a store.

The sampler's notes say which system call each thread is in, and who is at the other end of it. A
thread that polls, or that leaves the waiting to a library's helper thread, is known by its stack.
"""

import enum
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from commlens.record.layout import BlockedOn
from commlens.record.samples import Samples, ThreadRuns
from commlens.record.stacks import Stack
from commlens.record.wait_notes import WaitNote
from commlens.record.waiting import is_blocked_in, is_inside
from commlens.tables.process import Process

# Each matches the start of a frame's file, from its package on, and its function.
_FILE_LOCK = re.compile(r"filelock/\S+ \w*acquire|torch/utils/file_baton\.py wait")
_LOADER = re.compile(r"torch/utils/data/dataloader\.py (_get_data|_shutdown_workers)")
_PINNING = re.compile(r"torch/utils/data/_utils/pin_memory\.py")
_POOL = re.compile(r"multiprocess(ing)?/pool\.py")
_FUTURE = re.compile(r"concurrent/futures/|joblib/parallel\.py")
_EXECUTOR = re.compile(r"concurrent/futures/process\.py|\S*loky/process_executor\.py")
_SUBPROCESS = re.compile(r"subprocess\.py")
_MULTIPROCESSING = re.compile(r"multiprocess(ing)?/")
_WORKER_LOOP = re.compile(r"\S+ (_worker_loop|worker|_process_worker)$")
_QUEUE_GET = re.compile(r"multiprocess(ing)?/queues\.py get")
_LOADER_WORKER = "pt_data_worker"  # the name that torch gives such a process


class WaitKind(str, enum.Enum):
    """What a thread waits for."""

    CHILD = "child"
    LOADER_WORKER = "loader_worker"
    POOL_WORKER = "pool_worker"
    FILE_LOCK = "file_lock"
    STORE = "store"
    CONNECTION = "connection"


class FollowedWait(NamedTuple):
    """Where one thread's wait leads."""

    kind: WaitKind
    target: str | None = None  # a lock's file, a store's keys, or a peer's address
    pids: tuple[int, ...] = ()  # the children or workers, or the lock's holders
    certain: bool = True  # or these are only the processes that it can be waiting for
    all_idle: bool = False  # they are workers, and each waits for a task
    # Those processes, each followed by any that it waits for in turn, with what was seen of them.
    reached: tuple[tuple[int, WaitNote | None], ...] = ()


class Stay(NamedTuple):
    """The deepest call that a thread has long been in."""

    stack: Stack
    for_s: float
    until_ns: int


class WaitFollower:
    """Reads one process's notes of waits, beside its threads' stacks."""

    def __init__(self, process: Process, samples: Samples) -> None:
        self._process, self._samples = process, samples
        self._own = {note.thread: note for note in samples.waits if note.pid == process.pid}
        self._others = {note.pid: note for note in samples.waits if note.pid != process.pid}
        self._seen_ns = max((note.seen_ns for note in samples.waits), default=0)

    def follow(self, thread: ThreadRuns, stay: Stay) -> FollowedWait | None:
        """None if the thread is not known to wait for anything outside its process."""
        found = self._classify(thread, stay)
        return found and found._replace(reached=tuple(self._reached_from(found.pids)))

    def _classify(self, thread: ThreadRuns, stay: Stay) -> FollowedWait | None:
        stack, own = stay.stack, self._own.get(thread.id)
        polls_a_lock = is_inside(stack, _FILE_LOCK)
        # A live record's notes can be a moment newer than its header.
        age_ns = stay.until_ns - min(self._seen_ns, self._samples.until_ns)
        if not 0 <= age_ns <= stay.for_s * 1e9:  # they are of another wait
            return FollowedWait(WaitKind.FILE_LOCK) if polls_a_lock else None
        if polls_a_lock and (own is None or own.blocked_on is not BlockedOn.FILE_LOCK):
            return FollowedWait(WaitKind.FILE_LOCK)
        if is_inside(stack, _LOADER):
            named = [pid for pid, note in self._others.items() if note.name == _LOADER_WORKER]
            writers = (own and own.awaited) or self._awaited_in(_PINNING)
            workers = [pid for pid in writers if pid in named] or writers or named
            return self._of_workers(WaitKind.LOADER_WORKER, workers)
        has_stayed = thread.start_ns.searchsorted([self._seen_ns, stay.until_ns])
        is_same_call = polls_a_lock or has_stayed[0] == has_stayed[1]
        found = self._of_call(own, stack) if own and is_same_call else None
        return found or self._of_library(stack, own)

    def _of_call(self, own: WaitNote, stack: Stack) -> FollowedWait | None:
        if own.blocked_on is BlockedOn.FILE_LOCK:
            return FollowedWait(WaitKind.FILE_LOCK, own.target or None, own.awaited)
        if own.blocked_on is BlockedOn.STORE:
            return FollowedWait(WaitKind.STORE, own.target or None)
        if own.blocked_on is BlockedOn.PEER:
            if self._process.rendezvous == f"port {own.target.rpartition(':')[2]}":
                return FollowedWait(WaitKind.STORE)
            return FollowedWait(WaitKind.CONNECTION, own.target)
        if own.awaited:
            return self._of_children(own.awaited, stack, known=True)
        if own.blocked_on is BlockedOn.CHILD:  # for any child, as in os.wait()
            return self._of_children(self._children_of(own.pid), stack, known=True)
        return None

    def _of_library(self, stack: Stack, own: WaitNote | None) -> FollowedWait | None:
        if is_blocked_in(stack, _POOL):
            return self._of_workers(WaitKind.POOL_WORKER, self._awaited_in(_POOL))
        if is_blocked_in(stack, _FUTURE):
            # The future may be a thread's, so a process pool that has no work says nothing.
            found = self._of_workers(WaitKind.POOL_WORKER, self._awaited_in(_EXECUTOR))
            return found._replace(certain=False) if found and not found.all_idle else None
        children = [self._others[pid] for pid in self._children_of(self._process.pid or 0)]
        if is_blocked_in(stack, _SUBPROCESS):
            pids = [note.pid for note in children if not note.forked]
        elif is_blocked_in(stack, _MULTIPROCESSING):
            pids = [note.pid for note in children if not _only_serves(note)]
        else:
            return None
        writers = own.awaited if own else ()
        return self._of_children(writers or pids, stack, known=bool(writers))

    def _of_children(
        self, pids: Sequence[int], stack: Stack, *, known: bool
    ) -> FollowedWait | None:
        """Unless they are `known` to be awaited, only subprocess's one child is certain."""
        # A shell's children have its pipes too, and are reached through it.
        found = tuple(
            pid for pid in pids if pid not in self._others or self._others[pid].parent not in pids
        )
        if is_blocked_in(stack, _MULTIPROCESSING):
            started = tuple(child for pid in found for child in self._started_by_server(pid))
            known, found = known and len(started) == len(found), started
        certain = known or (len(found) == 1 and is_blocked_in(stack, _SUBPROCESS))
        return FollowedWait(WaitKind.CHILD, None, found, certain) if found else None

    def _of_workers(self, kind: WaitKind, pids: Iterable[int]) -> FollowedWait | None:
        started = {worker for pid in pids for worker in self._started_by_server(pid)}
        workers = sorted(started & self._others.keys())
        busy = [pid for pid in workers if not _is_idle(self._others[pid])]
        if busy or not workers:
            return FollowedWait(kind, None, tuple(busy)) if busy else None
        all_idle = all(self._others[pid].stack for pid in workers)
        return FollowedWait(kind, None, tuple(workers), certain=all_idle, all_idle=all_idle)

    def _started_by_server(self, pid: int) -> list[int]:
        """A fork server holds its children's pipes, and polls. Any other stands for itself."""
        note = self._others.get(pid)
        serves = note and not note.forked and note.blocked_on is BlockedOn.POLL
        return (self._children_of(pid) if serves else []) or [pid]

    def _awaited_in(self, library: re.Pattern[str]) -> list[int]:
        """The processes whose pipes are read by the helper threads of a library."""
        return [
            pid
            for thread in self._samples.threads
            if thread.id in self._own
            and is_inside(self._samples.stack(int(thread.stack[-1])), library)
            for pid in self._own[thread.id].awaited
        ]

    def _children_of(self, pid: int) -> list[int]:
        return [note.pid for note in self._others.values() if note.parent == pid != 0]

    def _reached_from(self, pids: Iterable[int]) -> Iterator[tuple[int, WaitNote | None]]:
        seen, waiting = set(), list(pids)[::-1]
        while waiting:
            if (pid := waiting.pop()) not in seen:
                seen.add(pid)
                yield pid, self._others.get(pid)
                if note := self._others.get(pid):
                    waiting += reversed(note.awaited or self._children_of(pid))


def _only_serves(note: WaitNote) -> bool:
    """Whether it is a loader's worker, or reads a pipe as the resource tracker does."""
    return note.name == _LOADER_WORKER or (not note.forked and note.blocked_on is BlockedOn.READ)


def _is_idle(worker: WaitNote) -> bool:
    """Whether it waits for a task. One without a stack does so if it waits as a queue would."""
    if worker.state not in "RS":
        return False
    if worker.stack:
        return is_inside(worker.stack, _QUEUE_GET) and is_inside(worker.stack, _WORKER_LOOP)
    reads_a_pipe = worker.blocked_on is BlockedOn.READ and worker.target.startswith("pipe:")
    return reads_a_pipe or worker.blocked_on in (BlockedOn.POLL, BlockedOn.SHARED_LOCK)
