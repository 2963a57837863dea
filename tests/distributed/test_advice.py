"""The switches that the advice names are there in the installed torch."""

import inspect
import re

import torch
from torch.distributed import Work, all_reduce, pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from commlens.analysis.whatif.advice import ADVICE
from commlens.analysis.whatif.scenarios.communication import WHEN_ACCUMULATING

TEXT = " ".join([*(row.text for row in ADVICE), WHEN_ACCUMULATING])


def test_each_argument_is_one_of_the_function_that_it_is_given_for():
    functions = {
        "persistent_workers": DataLoader,
        "dynamic": torch.compile,
        "n_microbatches": pipelining.Schedule1F1B,
        "broadcast_buffers": DistributedDataParallel,
        "forward_sync_buffers": DistributedDataParallel,
        "reshard_after_forward": fully_shard,
        "async_op": all_reduce,
    }
    assert set(re.findall(r"\b([a-z_]+)=", TEXT)) == set(functions)
    if torch.__version__ < "2.13":
        del functions["forward_sync_buffers"]
    for name, function in (functions | {"num_workers": DataLoader}).items():
        assert name in inspect.signature(function).parameters, name


def test_each_method_is_named_with_its_class():
    owners = {each.__name__: each for each in (DistributedDataParallel, FSDPModule, Work)}
    methods = re.findall(r"\b([A-Z]\w+)\.(\w+)\(", TEXT)
    assert len(methods) == 5 and all(callable(getattr(owners[c], name)) for c, name in methods)
    assert not re.findall(r"(?<![.\w])\w+\(", TEXT)


def test_each_function_of_torch_is_there():
    import torch._dynamo

    for path in re.findall(r"torch((?:\.\w+)+)", TEXT):
        found = torch
        for name in path.split(".")[1:]:
            found = getattr(found, name)
    hooks = re.findall(r"\w+_compress_hook", TEXT)
    assert hooks and all(hasattr(default_hooks, name) for name in hooks)
