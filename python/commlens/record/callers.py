"""The fields of a call that say where it came from."""

import os

from commlens.record.purposes import purpose_of
from commlens.record.stacks import Stack


def caller_fields(
    site: str | None, stack: Stack | None, thread: str | None, op: str, dtype: str | None
) -> dict[str, str | int | None]:
    """`where` is the line as people read it."""
    where = stack.where if stack else site and os.path.basename(site)
    if thread not in (None, "MainThread"):
        where = f"{where or 'an unknown line'}, on {_thread_text(thread or '')}"
    return {
        "site": site,
        "stack_id": stack.id if stack else None,
        "user_site": stack.user_site if stack else None,
        "purpose": purpose_of(stack, op, dtype) if stack else None,
        "thread": thread,
        "where": where,
    }


def _thread_text(name: str) -> str:
    if name.startswith("pt_autograd"):
        return "autograd's thread"
    return f"torch's thread {name}" if name.startswith("pt_") else f"thread {name}"
