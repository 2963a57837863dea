"""What `commlens bench` measured, and a run's ops as a share of that."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np

SCHEMA = 1
SLOW_SHARE = 0.7  # of the median

Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e30)]


@dataclass(frozen=True)
class Measurement:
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
    op: str
    bytes: int  # of all shards, without padding
    ratio: float  # of the largest shard to the others
    padded_s: float
    grouped_s: float
    wrong: int


@dataclass(frozen=True)
class Pair:
    ranks: tuple[int, int]
    bytes: int
    bytes_per_s: float
    slow: bool


@dataclass(frozen=True)
class Device:
    rank: int
    host: str
    workload: str
    flop: int  # in one step
    flop_per_s: float
    slow: bool


@dataclass(frozen=True)
class Bench:
    schema: int
    backend: str
    world_size: int
    dtype: str
    results: tuple[Measurement, ...]
    fits: tuple[Fit, ...] = ()
    skew: tuple[Skew, ...] = ()
    pairs: tuple[Pair, ...] = ()
    devices: tuple[Device, ...] = ()

    @property
    def wrong(self) -> int:
        return sum(each.wrong for each in self.results) + sum(each.wrong for each in self.skew)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def busbw_at(self, op: str, size_bytes: int) -> float | None:
        """Between two measured sizes on logarithmic scales, and null beyond twice their range."""
        name = "send_recv" if op in ("send", "recv") else op
        points = sorted(
            (each.bytes, each.busbw_bytes_per_s) for each in self.results if each.op == name
        )
        if not points or not points[0][0] / 2 <= size_bytes <= points[-1][0] * 2:
            return None
        return float(np.exp(np.interp(np.log(size_bytes), *np.log(points).T)))


def fit_line(results: Sequence[Measurement]) -> Fit:
    """Least squares of the relative errors, so that small sizes count as much as large ones."""
    sizes, times_s = np.array([(each.bytes, each.time_s) for each in results]).T
    terms = np.stack([1 / times_s, sizes / sizes.max() / times_s], axis=1)
    fits = []
    for used in ([0, 1], [0], [1]):  # neither may come out negative
        weights = np.zeros(2)
        weights[used] = np.linalg.lstsq(terms[:, used], np.ones(len(sizes)), rcond=None)[0]
        if weights.min() >= 0:
            errors = terms @ weights - 1
            algbw = float(sizes.max() / weights[1]) if weights[1] > 0 else None
            spread = float(np.sqrt(np.mean(errors**2))), float(np.abs(errors).max())
            fits.append(Fit(results[0].op, float(weights[0]), algbw, *spread))
    return min(fits, key=lambda fit: fit.rms_error)
