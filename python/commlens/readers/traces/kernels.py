"""Tells by its name whether a GPU kernel communicates, for which library, and what it does."""

import functools
import re
from typing import NamedTuple

from commlens.readers.common import NAMES_REMEMBERED, UNKNOWN_OP, op_of


class KernelKind(NamedTuple):
    """The library that a communication kernel belongs to, and its op."""

    backend: str
    op: str | None = None  # unless the name says it


# The first that is found in a kernel's name, less its arguments. It may be mangled.
_KERNELS = {
    r"nccl\w*Kernel|rccl(_main_k|GenericK)ernel|mscclKernel": KernelKind("nccl"),
    r"sglang.*cross_device_reduce": KernelKind("sglang", "all_reduce"),
    # Those of SGLang's csrc/distributed/, which have had an anonymous namespace and its own.
    r"all_reduce_(one|two|1|2)_?shot|^all_reduce_kernel$|sglang.*all_reduce": KernelKind(
        "sglang", "all_reduce"
    ),
    r"aiter.*(cross_device_reduce|all_?gather|reduce_scatter)": KernelKind("aiter"),
    r"cross_device_reduce": KernelKind("vllm", "all_reduce"),
    r"quickreduce": KernelKind("quickreduce", "all_reduce"),
    r"(flashinfer|tensorrt_llm|trtllm).*(all_?reduce|AllReduce)": KernelKind("trtllm"),
    r"(one|two)ShotAllReduceKernel|allreduce_fusion_kernel": KernelKind("trtllm"),
    r"moeA2A(Dispatch|Combine)Kernel|moeAllToAllKernel": KernelKind("trtllm", "all_to_all"),
    r"mscclpp|allreduce_LL_\dnode": KernelKind("mscclpp"),
    r"multimem_\w+_kernel|(one|two)_shot_\w*reduce\w*_kernel": KernelKind("symm_mem"),
    r"symmetric_memory.*barrier_kernel|^barrier_kernel": KernelKind("symm_mem", "barrier"),
    r"nvshmem_extension.*allToAllV": KernelKind("symm_mem", "all_to_all"),
    r"(deep_ep|hybrid_ep|dpsk(::|\d)ep).*(barrier|notify|clean_low_latency)": KernelKind(
        "deep_ep", "barrier"
    ),
    r"(deep_ep|hybrid_ep|dpsk(::|\d)ep).*(dispatch|combine)": KernelKind("deep_ep", "all_to_all"),
}
# Inductor names a kernel after the ops around it, and DeepEP's layout is worked out locally.
_COMPUTE = re.compile(r"^triton_\w*fused|dispatch_layout")
_LOOKS_ALIKE = re.compile(
    r"all_?reduce|all_?gather|reduce_?scatter|all_?(to|2)_?all|nvshmem|[nr]ccl|deep_?ep|dpsk::ep"
    r"|(put|wait)_signal|(one|two|1|2)_?shot|multimem|lamport|cross_device|(\b|_)a2a|mori::|pplx"
    r"|parallel_qknorm",
    re.IGNORECASE,
)
_PATTERNS = [(re.compile(pattern), kind) for pattern, kind in _KERNELS.items()]
_MOST_CHARACTERS = 300  # a name's function comes first, and its template arguments can be endless


@functools.lru_cache(maxsize=NAMES_REMEMBERED)
def function_of(name: str) -> str:
    """Returns a kernel's function with its namespaces, but without any arguments."""
    plain = name[:_MOST_CHARACTERS].removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split(r"[<(]", plain, maxsplit=1)[0]


@functools.lru_cache(maxsize=NAMES_REMEMBERED)
def kind_of(name: str) -> KernelKind | None:
    """Returns None for a kernel that is not known to communicate."""
    function = function_of(name)
    kind = next((kind for pattern, kind in _PATTERNS if pattern.search(function)), None)
    if kind is None or _COMPUTE.search(function):
        return None
    reduces_all = "cross_device_reduce" in function
    return kind._replace(
        op=kind.op or ("all_reduce" if reduces_all else op_of(function)) or UNKNOWN_OP
    )


@functools.lru_cache(maxsize=NAMES_REMEMBERED)
def looks_like_communication(name: str) -> bool:
    function = function_of(name)
    return bool(_LOOKS_ALIKE.search(function)) and not _COMPUTE.search(function)
