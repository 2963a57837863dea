"""What a process's optimizers updated, and what was reduced for them."""

import contextlib
import enum
from typing import Any, NamedTuple

from numpy.typing import NDArray

from commlens.record.definitions import DamagedError, Definitions
from commlens.record.stacks import Stack


class Reducer(enum.IntEnum):
    """How much of the parameters that a reducer has hooked was reduced in a step's backward."""

    NOTHING = 0
    PART = 1  # as under a compression hook
    ALL = 2


class UpdateRun(NamedTuple):
    """Steps in a row in which one optimizer updated the same parameters. Sizes are in elements."""

    optimizer: int
    first_ns: int
    first_step: int  # as this rank counts: by its marks, or else by its optimizers' rounds
    steps: int
    site: str | None  # of the optimizer's step
    stack: Stack | None
    hooked: int  # a reducer such as DDP's has a hook on them
    plain: int  # autograd writes their gradients, and tells no reducer
    assigned: int  # shards and master copies, whose gradients come from elsewhere
    # These two are of the plain ones or, without any, of the hooked ones.
    tensors: int
    shapes: tuple[tuple[int, ...], ...]  # each once, and no more than the first few dozen
    reducer: Reducer
    by_hand: int  # the most that a step had reduced for it other than by a reducer
    is_short: bool  # that was less than what no reducer had reduced
    steps_by_hand: int  # earlier ones of the process, in which it was enough
    passes: range  # at each step, how many backward passes had reduced something


def update_runs_of(cells: NDArray[Any], definitions: Definitions) -> tuple[UpdateRun, ...]:
    """Takes cells of `layout.UPDATES`, oldest first."""
    runs = []
    for values in cells.tolist():
        with contextlib.suppress(DamagedError, ValueError):
            runs.append(
                _run_of(dict(zip(cells.dtype.names or (), values, strict=True)), definitions)
            )
    return tuple(runs)


def _run_of(cell: dict[str, int], definitions: Definitions) -> UpdateRun:
    parameters = definitions.parameters(cell["parameters"])
    site, stack, _, _ = definitions.caller(cell["caller"])
    first, stride = cell["first_pass"], cell["passes_per_step"]
    return UpdateRun(
        optimizer=cell["optimizer"],
        first_ns=cell["first_ns"],
        first_step=cell["first_step"],
        steps=cell["steps"],
        site=site,
        stack=stack,
        hooked=parameters.hooked,
        plain=parameters.plain,
        assigned=parameters.assigned,
        tensors=parameters.tensors,
        shapes=tuple(map(tuple, parameters.shapes)),
        reducer=Reducer(cell["reducer"]),
        by_hand=cell["by_hand"],
        is_short=bool(cell["is_short"]),
        steps_by_hand=cell["steps_by_hand"],
        passes=range(first, first + stride * (cell["steps"] - 1) + 1, stride or 1),
    )
