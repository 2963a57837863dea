"""This rank's recent step time and budget, cheap enough to ask for in every step."""

import operator

from commlens.capture import controls, loader

# In the order of csrc/record/recent_steps.h. One rank can't tell a transfer from waiting for a
# slower rank or from a pipeline's bubble, so all three are its exposed communication.
_PARTS = (
    "idle_s",
    "exposed_communication_s",
    "data_s",
    "backward_s",
    "forward_s",
    "optimizer_s",
    "other_s",
)


def metrics(last: int = 20) -> dict[str, float]:
    """Returns this rank's mean step time over its `last` steps, and the parts that add up to it.

    It waits for nothing and sends nothing. On a GPU it covers the steps that the GPU has finished.
    The dict is empty until a step has been measured, and while nothing is being recorded.
    """
    if operator.index(last) < 1:
        raise ValueError(f"last={last} is not a positive number of steps")
    if loader.extension is None or not controls.is_enabled() or controls.is_compiling():
        return {}
    steps, parts_ns = loader.extension.sum_recent_steps(min(last, 2**63))
    if not (total_ns := sum(parts_ns)):
        return {}
    parts_s = {name: ns / steps / 1e9 for name, ns in zip(_PARTS, parts_ns, strict=True)}
    step_s = total_ns / steps / 1e9
    return {
        "steps": float(steps),
        "step_s": step_s,
        **parts_s,
        "exposed_communication_share": parts_s["exposed_communication_s"] / step_s,
    }
