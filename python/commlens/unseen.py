"""The known ways in which ranks communicate past the dispatcher's ops."""

GRAPHS = "CUDA graphs"
SYMMETRIC_MEMORY = "symmetric memory"
BARE_BACKEND = "a bare backend"
STORE = "a store"

WAYS: dict[str, tuple[str, ...]] = {
    GRAPHS: (),
    SYMMETRIC_MEMORY: (),
    "pynccl": (
        "vllm.distributed.device_communicators.pynccl",
        "sglang.srt.distributed.device_communicators.pynccl",
    ),
    "a custom all-reduce": (
        "vllm.distributed.device_communicators.custom_all_reduce",
        "sglang.srt.distributed.device_communicators.custom_all_reduce",
        "flashinfer.comm",
    ),
    "DeepEP": ("deep_ep.",),
    "pplx-kernels": ("pplx_kernels.",),
    "NVSHMEM": ("nvshmem.",),
    "NIXL": ("nixl.",),
    "MSCCL++": ("mscclpp.",),
    "torchcomms": ("torchcomms.",),
    "NCCL's Python bindings": ("nccl.", "cupyx.distributed", "cupy.cuda.nccl"),
    "mpi4py": ("mpi4py.MPI",),
    "Horovod": ("horovod.",),
    BARE_BACKEND: (),
    STORE: (),
}
"""Each way, with the prefixes of the modules whose import shows it. One without any is noted when
it is used. A record has a bit for each, in this order, so a new one goes last."""


def bit_of(way: str) -> int:
    return 1 << list(WAYS).index(way)


def ways_in(bits: int) -> tuple[str, ...]:
    return tuple(way for index, way in enumerate(WAYS) if bits >> index & 1)
