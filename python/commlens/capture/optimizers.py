"""Tells the hook which optimizer has stepped, also from inside `torch.compile`.

An optimizer's step is one of torch's named ranges, but compiled code opens none, and a call to us
would break its graph. Assigning a global does not: Dynamo repeats that each time the graph has
run. The hook hears it because the object that was there before is destroyed.
"""

from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

stepped: Any = None


def watch(extension: Any) -> None:
    extension.watch_stepped_optimizer(globals())
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    global stepped
    stepped = optimizer
