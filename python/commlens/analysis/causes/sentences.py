"""Says what a cause is."""

from collections.abc import Sequence

from commlens.analysis.causes.attribution import Culprit
from commlens.record.stacks import Frame

_LISTED = 3  # causes, which is what fits on a line
_WHERE = {
    "data": "in the data loader",
    "gc": "in Python's garbage collector",
    "cpu_contention": "spent waiting for a CPU",
    "compile": "in torch.compile",
    "device": "on the GPU, whose host had launched the work in time",
}
_SEEN = {
    "worker_start": " The DataLoader starts new workers there, as it does for each epoch.",
    "gil": " That thread holds the GIL meanwhile.",
}


def cause_text(culprit: Culprit) -> str:
    if culprit.by_kernels and culprit.kind == "device":
        return "with its GPU busy computing"
    parts = [_WHERE[culprit.kind]] if culprit.kind in _WHERE else []
    if culprit.by_kernels:
        parts.append("with its GPU idle, waiting for its host")
    if culprit.frame:
        parts.append(f"in {frame_text(culprit.frame)}")
    if culprit.kind == "code" and (callee := _callee(culprit)):
        parts.append(f"which calls {frame_text(callee)}")
    if culprit.module:
        parts.append(f"in module {culprit.module}")
    if culprit.thread:
        parts.append(f"on thread {culprit.thread}, which the step waits for")
    return ", ".join(parts)


def frame_text(frame: Frame) -> str:
    return (
        frame.short_site if frame.function == "<module>" else f"{frame.name} ({frame.short_site})"
    )


def _callee(culprit: Culprit) -> Frame | None:
    """In a framework, the user's own line may be no more than `trainer.train()`."""
    frames = culprit.stack.frames if culprit.stack else ()
    inner = frames[: frames.index(culprit.frame)] if culprit.frame else ()
    return next((frame for frame in inner if frame.in_framework), None)


def why_text(culprits: Sequence[Culprit], main_kind: str | None, *, too_few: bool) -> str:
    if not culprits:
        return "There are too few samples to say why." if too_few else "No one cause stands out."
    first, *others = culprits[:_LISTED]
    rest = "".join(f"; {each.share:.0%} {cause_text(each)}" for each in others)
    seen = _SEEN.get(main_kind or "", "")
    if first.by_kernels and first.kind == "code":
        seen = " `commlens run` names the function that its host is in."
    return f"{first.share:.0%} of that is {cause_text(first)}{rest}.{seen}"
