"""Each rank's achieved FLOP/s, on a matrix product or on the user's model."""

import importlib
import os
import runpy
import statistics
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from commlens.errors import InputError
from commlens.tables.bench import SLOW_SHARE, Device
from commlens.workloads.options import BenchOptions
from commlens.workloads.world import World, slowest_s


class Step(NamedTuple):
    """A piece of compute to time, and the floating-point operations in it."""

    name: str
    run: Callable[[], object]
    flop: int


def prepare_step(world: World, model: str | None) -> Step:
    """Makes the step and runs it once, so that a broken model is refused before the long part."""
    try:
        name, run = (
            (model, _training_step(model, world.device)) if model else _product(world.device)
        )
        with FlopCounterMode(display=False) as counter:
            run()
    except Exception as error:  # the user's code may raise anything
        raise InputError(
            f"--model {model} can't be run: {type(error).__name__}: {error}"
        ) from error
    if not counter.get_total_flops():
        raise InputError(f"--model {model} runs no op whose FLOP torch counts")
    return Step(name, run, counter.get_total_flops())


def measure_devices(world: World, step: Step, options: BenchOptions) -> tuple[Device, ...]:
    time_s = slowest_s([world.time_each(step.run, options.warmup, options.repeats)])
    found = world.gather((world.host, step.flop, step.flop / time_s))
    usual = statistics.median_high(rate for *_, rate in found)
    return tuple(
        Device(rank, host, step.name, flop, rate, rate < SLOW_SHARE * usual)
        for rank, (host, flop, rate) in enumerate(found)
    )


def _product(device: torch.device) -> tuple[str, Callable[[], object]]:
    side, dtype = (8192, torch.float16) if device.type == "cuda" else (1024, torch.float32)
    left, right = torch.randn(2, side, side, dtype=dtype, device=device)
    return f"a {side} x {side} {str(dtype).removeprefix('torch.')} product", lambda: left @ right


def _training_step(name: str, device: torch.device) -> Callable[[], object]:
    source, _, function = name.rpartition(":")
    if not source:
        raise ValueError("name it as FILE.py:FUNCTION or MODULE:FUNCTION")
    is_file = source.endswith(".py")
    sys.path.insert(0, os.path.dirname(os.path.abspath(source)) if is_file else os.getcwd())
    names = runpy.run_path(source) if is_file else vars(importlib.import_module(source))
    model, inputs, *own = names[function]()
    model.to(device)
    inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), inputs)
    optimizer = own[0] if own else torch.optim.AdamW(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        if isinstance(inputs, Mapping):
            output = model(**inputs)
        else:
            output = model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)
        _loss_of(output).backward()
        optimizer.step()

    return step


def _loss_of(output: Any) -> Any:
    if (loss := getattr(output, "loss", None)) is not None:
        return loss
    tensors = [leaf for leaf in tree_leaves(output) if getattr(leaf, "requires_grad", False)]
    return sum(tensor.float().square().mean() for tensor in tensors)
