"""What a process's threads waited for, and where its children were, when it last stood still."""

import contextlib
from typing import NamedTuple

from commlens.record import layout
from commlens.record.definitions import DamagedError, Definitions
from commlens.record.fields import text
from commlens.record.image import markers_of
from commlens.record.layout import BlockedOn, Image, MarkerKind
from commlens.record.stacks import Stack


class WaitNote(NamedTuple):
    """A thread of the recording process, or the main thread of a descendant or a lock's holder."""

    pid: int
    thread: int
    blocked_on: BlockedOn
    target: str  # a file's path, a peer's address, or a store's keys
    awaited: tuple[int, ...]  # pids: the child, a pipe's writers, or a lock's holders
    since_ns: int  # from when each look has found the same
    seen_ns: int
    # The rest is only for another process.
    parent: int  # 0 unless it is a descendant
    name: str
    state: str  # the kernel's letter for it
    threads: int
    exit_status: int  # as wait() would give it
    forked: bool  # from the recording process, with no exec on the way
    stack: Stack | None


def wait_notes_of(image: Image, definitions: Definitions) -> tuple[WaitNote, ...]:
    """Decodes the notes in the order of their threads' ids, and leaves out the damaged ones."""
    cells = markers_of(image, MarkerKind.WAIT).view(layout.WAIT)[:, 0]
    notes = []
    for stamp, since_ns, seen_ns, note, stack, _ in sorted(cells.tolist()):
        with contextlib.suppress(DamagedError):
            packed = definitions.wait(note)
            is_known = packed.blocked_on < len(BlockedOn)
            notes.append(
                WaitNote(
                    pid=packed.pid,
                    thread=stamp >> layout.NUMBER.shift,
                    blocked_on=BlockedOn(packed.blocked_on) if is_known else BlockedOn.UNKNOWN,
                    target=text(packed.target),
                    awaited=tuple(packed.awaited),
                    since_ns=since_ns,
                    seen_ns=seen_ns,
                    parent=packed.parent,
                    name=text(packed.name),
                    state=text(packed.state),
                    threads=packed.threads,
                    exit_status=packed.exit_status,
                    forked=packed.forked,
                    stack=definitions.stack(stack),
                )
            )
    return tuple(notes)
