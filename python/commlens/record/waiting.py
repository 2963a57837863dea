"""Tells from a stack that a thread waits: for work to come in, or for another process's answer."""

import itertools
import re
from collections.abc import Iterator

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
_PRIMITIVE = re.compile(r"(threading|selectors|queue)\.py")
DATA_LOADER = "torch/utils/data/"


def _library_calls(stack: Stack | None) -> Iterator[str]:
    """The innermost frames, as far as none is the user's, in the form that patterns match."""
    frames = stack.frames if stack else ()
    inner = frames[: stack.user_frames[0]] if stack and stack.user_frames else frames
    return (f"{each.library} {each.function}" for each in inner)


def _calls(stack: Stack | None, pattern: re.Pattern[str]) -> bool:
    """Whether such a library's function is running, with none of the user's code inside it."""
    if stack is None or loads_data(stack):
        return False
    # A queue waits on a condition, and a connection in a selector, so up to three frames deep.
    return any(map(pattern.fullmatch, itertools.islice(_library_calls(stack), 3)))


def is_inside(stack: Stack | None, pattern: re.Pattern[str]) -> bool:
    """Whether any frame inside the user's code begins as the pattern says."""
    return any(map(pattern.match, _library_calls(stack)))


def is_blocked_in(stack: Stack | None, pattern: re.Pattern[str]) -> bool:
    """Whether the innermost frame begins so, apart from those that every wait goes through."""
    return bool(
        pattern.match(next(itertools.dropwhile(_PRIMITIVE.match, _library_calls(stack)), ""))
    )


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
