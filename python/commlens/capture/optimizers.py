"""Tells the hook which optimizer has stepped, also from inside `torch.compile`.

An optimizer's step is one of torch's named ranges, but compiled code opens none, and a call to us
would break its graph. Assigning a global does not: Dynamo repeats that each time the graph has
run. The hook hears it because the object that was there before is destroyed.
"""

from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

stepped: Any = None


def watch(extension: Any) -> None:
    watch_global(extension)
    register_optimizer_step_post_hook(_after_step)


def watch_global(extension: Any) -> None:
    """Dynamo finds the global by this module's name, so in the copy that was imported last."""
    extension.watch_stepped_optimizer(globals(), vars(torch._C.TensorBase)["_cdata"])


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    global stepped
    stepped = optimizer
