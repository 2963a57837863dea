"""What differs between torch.distributed's backends, as one row of traits for each.

Other code asks for a trait, and never for a backend's name. The recorder has a table of its own,
in csrc/hook/backend_table.h.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Backend:
    """The traits of one backend. The defaults assume the least, and serve for an unknown one."""

    name: str
    # Its ops are kernels on a GPU's streams. Otherwise they run on the host.
    on_gpu: bool = False
    # A recv must have exactly the size of its send. Otherwise its buffer may be larger.
    exact_recv_size: bool = False
    # It tells a profiler plugin when its kernels ran.
    has_profiler_plugin: bool = False
    # The program that starts its ranks and tells each its place, if torch's store does not.
    launcher: str | None = None
    # Its own count of a group's ops takes in sends and recvs.
    counts_p2p: bool = False
    # The parts of an all_gather or a reduce_scatter may differ in size between ranks.
    uneven_parts: bool = False
    # One all_reduce may take several tensors.
    coalesces_all_reduce: bool = True
    # It runs a reduce_scatter as an all_reduce, and names its profiler row after that.
    reduce_scatter_is_all_reduce: bool = False
    # It can't send the dtypes whose names begin with one of these.
    missing_dtypes: tuple[str, ...] = ()


BACKENDS = (
    Backend(
        "gloo",
        counts_p2p=True,
        reduce_scatter_is_all_reduce=True,
        missing_dtypes=("float8", "uint16", "uint32", "uint64"),
    ),
    Backend("nccl", on_gpu=True, exact_recv_size=True, has_profiler_plugin=True, uneven_parts=True),
    Backend(
        "mpi",
        launcher="mpirun",
        coalesces_all_reduce=False,
        missing_dtypes=("float8", "float16", "bfloat16", "bool"),
    ),
)


def known_backend(name: str) -> Backend | None:
    """Finds the row whose name begins this one, so that a variant such as `nccl2` shares it."""
    return next((backend for backend in BACKENDS if name.startswith(backend.name)), None)


def backend_of(name: str) -> Backend:
    """Returns the traits of any backend: those of its row, or else the defaults."""
    return known_backend(name) or Backend(name)


def default_backend(*, on_gpu: bool) -> Backend:
    """Returns the backend that torch itself picks for a GPU, or for the host: the first row."""
    return next(backend for backend in BACKENDS if backend.on_gpu == on_gpu)
