"""What an op is for, as its stack shows."""

import functools
from typing import NamedTuple

from commlens.record.stacks import Stack


class _Rule(NamedTuple):
    """A kind of frame that shows what an op is for."""

    purpose: str
    file: str  # how it begins, from its package's name
    function: str = ""  # a part of its name
    op: str | None = None
    dtype: str | None = None
    innermost: bool = False  # C++ launches the op, straight from this frame


_DDP, _FSDP2 = "torch/nn/parallel/distributed.py", "torch/distributed/fsdp/_fully_shard/"
_FSDP1, _ZERO = "torch/distributed/fsdp/_runtime_utils.py", "deepspeed/runtime/zero/"
_BACKWARD = "torch/autograd/graph.py", "_engine_run_backward", "all_reduce"

# The first that fits counts: a checkpoint sends objects, and a pipeline's stage may be sharded.
_RULES = (
    _Rule("checkpoint", "torch/distributed/checkpoint/"),
    _Rule("fsdp_unshard", _FSDP2, "foreach_all_gather"),
    _Rule("fsdp_reduce", _FSDP2, "foreach_reduce"),
    _Rule("fsdp_unshard", _FSDP1, "_unshard"),
    _Rule("fsdp_reduce", _FSDP1, "_reduce_grad"),
    _Rule("ddp_join", "torch/distributed/algorithms/join.py"),
    _Rule("ddp_join", _DDP, "_check_global_requires_backward_grad_sync"),
    _Rule("ddp_unused", *_BACKWARD, dtype="int32", innermost=True),
    _Rule("ddp_bucket", *_BACKWARD, innermost=True),
    _Rule("ddp_bucket", "torch/distributed/algorithms/ddp_comm_hooks/"),
    _Rule("ddp_buffers", _DDP, "_buffers"),
    _Rule("ddp_setup", _DDP, "__init__"),
    _Rule("ddp_setup", _DDP, "_pre_forward", innermost=True),
    _Rule("batch_norm", "torch/nn/modules/_functions.py"),
    _Rule("grad_norm", "torch/nn/utils/clip_grad.py"),
    _Rule("dtensor", "torch/distributed/tensor/"),
    _Rule("pipeline", "torch/distributed/pipelining/", op="send"),
    _Rule("pipeline", "torch/distributed/pipelining/", op="recv"),
    _Rule("object", "torch/distributed/distributed_c10d.py", "_object"),
    _Rule("checkpoint", "", "save_checkpoint"),
    _Rule("zero_gather", _ZERO, op="all_gather"),
    _Rule("zero_reduce", _ZERO, "ipg_grads"),
)
_WORDS = {
    "checkpoint": "for a checkpoint",
    "fsdp_unshard": "the unshard of {module}",
    "fsdp_reduce": "the gradients of {module}",
    "ddp_join": "for DDP's join",
    "ddp_unused": "DDP's search for unused parameters",
    "ddp_bucket": "a DDP bucket",
    "ddp_buffers": "DDP's buffers",
    "ddp_setup": "DDP's set-up",
    "batch_norm": "for SyncBatchNorm",
    "grad_norm": "the gradients' norm",
    "dtensor": "for a DTensor",
    "pipeline": "between pipeline stages",
    "object": "of a Python object",
    "zero_gather": "ZeRO's parameters",
    "zero_reduce": "ZeRO's gradients",
}


@functools.lru_cache(maxsize=4096)
def purpose_of(stack: Stack, op: str, dtype: str | None) -> str | None:
    """Only the frames inside the user's innermost count: a layer's own op is not its wrapper's."""
    frames = stack.frames[: stack.user_frames[0]] if stack.user_frames else stack.frames
    for rule in _RULES:
        if rule.op in (None, op) and rule.dtype in (None, dtype):
            for frame in frames[: 1 if rule.innermost else None]:
                if frame.short_file.startswith(rule.file) and rule.function in frame.function:
                    return rule.purpose
    return None


def call_text(op: str, purpose: str | None, module: str | None, where: str | None) -> str:
    """Describes a call, as in "all_gather (the unshard of layers.3) at train.py:41"."""
    name = f"module {module}" if module and module.isdecimal() else module or "an FSDP module"
    words = f" ({_WORDS[purpose].format(module=name)})" if purpose else ""
    return f"{op}{words}{f' at {where}' if where else ''}"
