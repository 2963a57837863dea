"""Tells from a stack that a thread waits: for work to come in, or for another process's answer."""

import re

from commlens.record.stacks import Stack

# Each matches a frame's file, from its package on, and its function.
_FOR_A_RAY_TASK = re.compile(r"ray/_private/worker\.py main_loop")
_FOR_WORK = re.compile(
    r"(asyncio/|multiprocessing/)?queues?\.py get|selectors\.py select|socket\.py accept"
    r"|multiprocessing/connection\.py (recv|poll|wait)|zmq/\S+ (recv|poll)\w*"
    rf"|{_FOR_A_RAY_TASK.pattern}"
)
_FOR_AN_ANSWER = re.compile(
    r"(socket|ssl|threading|subprocess)\.py \w+|concurrent/futures/\S+ \w+|ray/\S+ \w+"
    r"|torch/distributed/distributed_c10d\.py \w+"
)
DATA_LOADER = "torch/utils/data/"


def _calls(stack: Stack | None, pattern: re.Pattern[str]) -> bool:
    """Whether such a library's function is running, with none of the user's code inside it."""
    if stack is None or loads_data(stack):
        return False
    inner = stack.frames[: stack.user_frames[0]] if stack.user_frames else stack.frames
    # A queue waits on a condition, and a connection in a selector, so up to three frames deep.
    return any(pattern.fullmatch(f"{each.library} {each.function}") for each in inner[:3])


def loads_data(stack: Stack) -> bool:
    return any((each.library or "").startswith(DATA_LOADER) for each in stack.frames)


def waits_for_a_ray_task(stack: Stack | None) -> bool:
    frame = stack.frames[0] if stack else None
    return frame is not None and bool(
        _FOR_A_RAY_TASK.fullmatch(f"{frame.library} {frame.function}")
    )


def waits_for_work(stack: Stack | None) -> bool:
    return _calls(stack, _FOR_WORK) and (
        waits_for_a_ray_task(stack) or not _calls(stack, _FOR_A_RAY_TASK)
    )


def waits_for_another_process(stack: Stack | None) -> bool:
    return waits_for_work(stack) or _calls(stack, _FOR_AN_ANSWER)
