"""What `commlens bench` measured: its result, and the baseline that `report` reads."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np

SCHEMA = 1  # the version of the JSON, for the programs that read it
# A device or link is slow below this share of the usual rate. Healthy ones scatter less.
SLOW_SHARE = 0.7

Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e30)]


@dataclass(frozen=True)
class Measurement:
    """The time and bandwidth of one op at one size, as a row of nccl-tests has them."""

    op: str
    bytes: Annotated[int, msgspec.Meta(gt=0, lt=2**62)]
    count: int  # elements, as in nccl-tests: of one rank's part, where there are parts
    time_s: Positive
    algbw_bytes_per_s: Positive
    busbw_bytes_per_s: Positive
    wrong: int


@dataclass(frozen=True)
class Fit:
    """time = latency_s + bytes / algbw_bytes_per_s. The errors are shares of the measured times."""

    op: str
    latency_s: float
    algbw_bytes_per_s: float | None  # null if the sizes were too small to show one
    rms_error: float
    max_error: float


@dataclass(frozen=True)
class Skew:
    """The times of an op on uneven shards: padded to one size, and as one op for each rank."""

    op: str
    bytes: int  # of all shards, without padding
    ratio: float  # of the largest shard to the others
    padded_s: float
    grouped_s: float
    wrong: int


@dataclass(frozen=True)
class Pair:
    """The bandwidth between two ranks."""

    ranks: tuple[int, int]
    bytes: int
    bytes_per_s: float
    slow: bool
    hosts: tuple[str, str] = ("", "")


@dataclass(frozen=True)
class Network:
    """The bandwidth between hosts, each way, with all their ranks sending."""

    hosts: tuple[str, ...]
    bytes_per_s: tuple[tuple[float | None, ...], ...]  # a matrix; None for what wasn't tried
    usual_bytes_per_s: float
    slow_hosts: tuple[str, ...]
    slow_links: tuple[tuple[str, str], ...]  # between hosts that are otherwise sound


@dataclass(frozen=True)
class Device:
    """The compute rate of one rank's GPU or CPU."""

    rank: int
    host: str
    workload: str
    flop: int  # in one step
    flop_per_s: float
    slow: bool


@dataclass(frozen=True)
class Bench:
    """The whole result of a benchmark. docs/reference/bench.md explains the fields."""

    schema: int
    backend: str
    world_size: int
    dtype: str
    results: tuple[Measurement, ...]
    fits: tuple[Fit, ...] = ()
    skew: tuple[Skew, ...] = ()
    pairs: tuple[Pair, ...] = ()
    devices: tuple[Device, ...] = ()
    pair_rounds: int = 0
    network: Network | None = None  # with pairs on several hosts

    @property
    def wrong(self) -> int:
        return sum(each.wrong for each in self.results) + sum(each.wrong for each in self.skew)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def busbw_at(self, op: str, size_bytes: int) -> float | None:
        """Interpolates on logarithmic scales. It gives None beyond twice the measured range."""
        name = "send_recv" if op in ("send", "recv") else op
        points = sorted(
            (each.bytes, each.busbw_bytes_per_s) for each in self.results if each.op == name
        )
        if not points or not points[0][0] / 2 <= size_bytes <= points[-1][0] * 2:
            return None
        return float(np.exp(np.interp(np.log(size_bytes), *np.log(points).T)))
