"""Says what a cause is, and what to do about it."""

from collections.abc import Sequence

from commlens.analysis.causes.attribution import Culprit
from commlens.analysis.whatif.findings import Cause
from commlens.record.stacks import Frame
from commlens.wording import time_text

_LISTED = 3  # causes, which is what fits on a line
_WHERE = {
    "data": "in the data loader",
    "gc": "in Python's garbage collector",
    "cpu_contention": "spent waiting for a CPU",
    "compile": "in torch.compile",
    "device": "on the GPU, whose host had launched the work in time",
}
LOADER_ADVICE = "Give the DataLoader more workers, or read and decode its samples ahead of time."
_HOST_ADVICE = (
    "Its CPU launches kernels too slowly: look at its cores and their binding, or launch fewer. "
    "`commlens run` names the function."
)
_ADVICE = {
    "data": LOADER_ADVICE,
    "gc": "Call gc.freeze() after set-up; or gc.disable(), and gc.collect() on all ranks in the "
    "same step.",
    "cpu_contention": "Give it cores of its own: look for other processes there, a CPU quota, and "
    "too many threads or loader workers.",
    "compile": "See with TORCH_LOGS=recompiles why it compiles again; pad its inputs, or mark "
    "their sizes as dynamic.",
    "device": "Compare its GPU's clocks and temperature, and the sizes of its inputs, with the "
    "others'.",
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
        frame.short_site
        if frame.function == "<module>"
        else f"{frame.function} ({frame.short_site})"
    )


def _callee(culprit: Culprit) -> Frame | None:
    """In a framework, the user's own line may be no more than `trainer.train()`."""
    frames = culprit.stack.frames if culprit.stack else ()
    inner = frames[: frames.index(culprit.frame)] if culprit.frame else ()
    return next((frame for frame in inner if frame.in_framework), None)


def loading_text(time_s: float, culprit: Culprit) -> str:
    return f"Every rank spends at least {time_text(time_s)} of each step {cause_text(culprit)}."


def why_text(causes: Sequence[Cause], *, too_few: bool) -> str:
    if not causes:
        return "There are too few samples to say why." if too_few else "No one cause stands out."
    rest = "".join(f"; {each.share:.0%} {each.text}" for each in causes[1:_LISTED])
    return f"{causes[0].share:.0%} of that is {causes[0].text}{rest}."


def fix_for(culprit: Culprit) -> str | None:
    """What is done about such a cause as a rule. The job's own code has no such fix."""
    if culprit.kind == "code":
        return _HOST_ADVICE if culprit.by_kernels else None
    return _ADVICE[culprit.kind]
