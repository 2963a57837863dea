"""Makes a baseline of what the programs of nccl-tests measured, be that from their text or JSON."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from commlens.errors import InputError
from commlens.readers.common import dtype_of, op_of
from commlens.tables.bench import SCHEMA, Bench, Measurement
from commlens.tables.ops import OPS, bus_factor

_LEAST_STEPS = 100  # of its last decimal; a bandwidth below that says too little


class Result(NamedTuple):
    """The out-of-place figures for one size. Bandwidths are in GB/s."""

    size_bytes: int
    elements: int
    dtype: str
    reduces: bool
    has_root: bool
    time_us: float | None  # with `-C 1`, only the time of the launch is given in its place
    algbw: float
    busbw: float
    wrong: float

    @property
    def is_sound(self) -> bool:
        figures = (self.time_us or 0, self.algbw, self.busbw, self.wrong, self.size_bytes)
        return all(0 <= each < 1e15 for each in figures)


@dataclass
class Program:
    """What one program, such as all_reduce_perf, measured."""

    name: str | None
    ranks: int  # in one communicator, of which NCCL_TESTS_SPLIT makes several
    place: str  # in the file, for a message
    resolution: float  # of its bandwidths
    results: list[Result] = field(default_factory=list)


def bench_of(programs: Sequence[Program], file_name: str) -> Bench:
    """Takes the median where a size was run more than once."""
    if not (programs := [each for each in programs if each.results]):
        raise InputError("it has nccl-tests' headings, but no result")
    if len(sizes := sorted({each.ranks for each in programs})) > 1:
        raise InputError(f"it has runs on {sizes[0]} and on {sizes[1]} ranks; split it into files")
    if sizes[0] < 2:
        raise InputError("it lists fewer than two ranks in one group under 'Using devices'")
    alike: dict[tuple[str, int], list[Measurement]] = defaultdict(list)
    for program in programs:
        op = _op_of(program, file_name if len(programs) == 1 else "")
        for result in program.results:
            if measurement := _measurement(op, result, program):
                alike[op, measurement.bytes].append(measurement)
    if not alike and programs[0].results[0].time_us is None:
        raise InputError("it has the times of launches, and not of ops; run it without -C 1")
    if not alike:
        raise InputError("none of its results has a size and a time")
    results = []
    for runs in alike.values():
        time_s = statistics.median_low(each.time_s for each in runs)
        results.append(next(each for each in runs if each.time_s == time_s))
    dtype = programs[0].results[0].dtype
    return Bench(SCHEMA, "nccl", sizes[0], dtype_of([dtype]) or dtype, tuple(results))


def _op_of(program: Program, file_name: str) -> str:
    """Older versions don't print their name. Most can then be told by their columns."""
    if program.name:
        return op_of(program.name) or program.name
    if (named := op_of(file_name)) and named != "barrier":
        return named
    result = max(program.results, key=lambda each: each.algbw)
    ratio = result.busbw / max(result.algbw, 1e-9)
    candidates = {
        (True, False): ["all_reduce", "reduce_scatter", "send"],
        (True, True): ["reduce"],
        (False, True): ["broadcast", "gather", "scatter"],
        (False, False): ["all_gather", "all_to_all"],
    }[result.reduces, result.has_root]
    factors = {op: bus_factor(op, program.ranks) or 0 for op in candidates}
    fits = [op for op, factor in factors.items() if math.isclose(ratio, factor, rel_tol=0.003)]
    if len(fits) != 1:
        raise InputError(
            f"it doesn't say which program made {program.place}; "
            "put a line with its name, such as all_gather_perf, before that"
        )
    return fits[0].replace("send", "send_recv")


def _measurement(op: str, result: Result, program: Program) -> Measurement | None:
    least = _LEAST_STEPS * program.resolution
    if result.time_us is not None:
        time_s = result.time_us / 1e6
    else:  # the bandwidths are still those of the op itself
        time_s = result.size_bytes / (result.algbw * 1e9) if result.algbw >= least else 0
    if not result.size_bytes or time_s < 1e-12:
        return None
    algbw, busbw = result.size_bytes / time_s, result.busbw * 1e9
    if result.busbw < least:
        busbw = algbw * ((bus_factor(op, program.ranks) if op in OPS else None) or 1)
    return Measurement(
        op, result.size_bytes, result.elements, time_s, algbw, busbw, int(result.wrong)
    )
