"""Lays evenly spaced instants over some work, and looks up what its rank was doing at each."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl

from commlens.analysis.arrays import Floats, Integers
from commlens.analysis.causes.spans import NEVER_NS, Spans
from commlens.analysis.timeline.phases import Phases
from commlens.record.layout import NO_CELL
from commlens.record.samples import Samples, ThreadRuns
from commlens.record.stacks import Stack
from commlens.tables import ranges
from commlens.tables.job import Tables

UNSAMPLED = -1
_PROBES = 50_000  # which bounds the time that looking them up takes
_LEAST_GAP_S = 0.001  # a tenth of the sampler's period, so closer ones would tell no more
# A frame in one of these gives the kind, the first that fits. torch.compile's other files are on
# the stack also while compiled code only runs.
_KINDS = {
    "compile": (
        "torch/_dynamo/convert_frame.py",
        "torch/_inductor/compile_fx.py",
        "triton/compiler/",
    ),
    "data": ("torch/utils/data/", "torchdata/", "accelerate/data_loader.py"),
}
_SYNCHRONIZE = ("torch/cuda/", "torch/accelerator/")  # a function of that name waits for the GPU


class Probes(NamedTuple):
    """What some ranks did at many instants.

    The frame has a row per instant, by rank and time, with the columns of its span and these.

    length_s: the time that it stands for.
    kind, module: as a cause's.
    stack: its place in `Activity.stacks`, or UNSAMPLED.
    cpu, wait: the shares of that time on a CPU, and waiting for one.
    gpu_busy: the share in which the GPU computed, if the input has its kernels, and else 0.
    helper, helper_name, helper_busy: the busiest other thread's stack, name, and cpu + wait.
    """

    frame: pl.DataFrame
    resolution_s: float  # of the samples, or of the probes where those are further apart


class Activity:
    """What a job's ranks did, from their samples and ranges. Each rank's are read once."""

    def __init__(self, tables: Tables, phases: Phases) -> None:
        self._tables, self._phases = tables, phases
        self._samples = functools.cache(tables.samples)
        self._ranges = functools.cache(
            lambda process_index: tables.ranges(slice(process_index, process_index + 1))
        )
        self.stacks: list[Stack] = []
        self._kinds: list[str] = []
        self._places: dict[Stack, int] = {}

    def rank_of(self, process_index: int) -> int:
        return self._tables.processes[process_index].rank

    def is_sampled(self, process_index: int) -> bool:
        return self._tables.processes[process_index].is_sampled

    @property
    def has_kernels(self) -> bool:
        return bool(self._tables.compute_readers)

    def loads_in_process(self, process_index: int) -> bool:
        """Whether the rank's DataLoader has no workers."""
        return bool(self._ranges(process_index)["name"].str.contains(ranges.NO_WORKERS).any())

    def is_in(self, has_it: Callable[[Stack], bool]) -> pl.Expr:
        """For the probes that have been made so far, whether their stacks pass a test."""
        return pl.col("stack").is_in([at for at, each in enumerate(self.stacks) if has_it(each)])

    def knows_of(self, spans: Spans) -> bool:
        """Whether there is anything to look up."""
        process_index = spans["process_index"][0]
        on_gpu = (spans["launch_ns"] != NEVER_NS).any()
        return (
            self.is_sampled(process_index) or on_gpu or not self._ranges(process_index).is_empty()
        )

    def probe(self, spans: Spans) -> Probes:
        """Takes at least one span."""
        spans = spans.sort("process_index", "start_ns")
        work_s = spans["work_s"].to_numpy()
        gap_s = max(work_s.sum() / _PROBES, _LEAST_GAP_S)
        counts = np.ceil(work_s / gap_s).astype(np.int64).clip(1)
        span = np.repeat(np.arange(len(spans)), counts)
        length_s = (work_s / counts)[span]
        turn = np.arange(len(span)) - (np.cumsum(counts) - counts)[span] + 0.5
        after_ns = pl.Series((1e9 * turn * length_s).astype(np.int64))
        probes = spans[span].with_columns(length_s=length_s, at_ns=pl.col("start_ns") + after_ns)
        by_rank = probes.partition_by("process_index")
        periods_s = [
            each.period_s for rank in by_rank if (each := self._samples(rank["process_index"][0]))
        ]
        resolution_s = 0 if self.has_kernels else max([gap_s, *periods_s])
        return Probes(pl.concat(map(self._look_up, by_rank)), resolution_s)

    def _look_up(self, probes: pl.DataFrame) -> pl.DataFrame:
        process_index, at_ns = probes["process_index"][0], probes["at_ns"].to_numpy()
        probes = probes.with_columns(
            **self._sampled(process_index, at_ns), gpu_busy=self._gpu_busy(probes)
        )
        named, name = self._ranges(process_index), pl.col("name")

        def inside(some: pl.DataFrame) -> pl.Series:
            return _innermost(some, at_ns).is_not_null()

        passes = named.with_columns(name.str.extract(ranges.MODULE_PASS)).drop_nulls("name")
        of_stack = pl.Series([*self._kinds, "code"]).gather(probes["stack"])
        loads = self._phases.of(process_index).filter(phase="data").rename({"phase": "name"})
        # What a host does is of no account while it is ahead of its GPU, or waits for it.
        is_gpu_bound = pl.col("at_ns") > pl.col("launch_ns")
        is_gpu_bound |= pl.Series(self._phases.host_is_ahead(process_index, at_ns))
        is_gpu_bound |= inside(named.filter(name == ranges.GPU_SYNC))
        kind = (
            pl.when(is_gpu_bound, pl.lit(not self.has_kernels))
            .then(pl.lit("device"))
            .when(inside(named.filter(name == ranges.COLLECTION)))
            .then(pl.lit("gc"))
            .when(of_stack == "code", inside(loads))
            .then(pl.lit("data"))
            .otherwise(of_stack)
        )
        return probes.with_columns(kind=kind, module=_innermost(passes, at_ns))

    def _gpu_busy(self, probes: pl.DataFrame) -> Floats:
        if not self.has_kernels:
            return np.zeros(len(probes))
        intervals_ns = self._tables.compute_readers[probes["process_index"][0]]()
        at_ns = probes["at_ns"].to_numpy()
        half_ns = (probes["length_s"].to_numpy() * 1e9 / 2).astype(np.int64).clip(1)
        busy_ns = ranges.busy_within(intervals_ns, at_ns - half_ns, at_ns + half_ns)
        return np.asarray(busy_ns / (2 * half_ns))

    def _sampled(self, process_index: int, at_ns: Integers) -> dict[str, pl.Series]:
        stack, helper = np.full((2, len(at_ns)), UNSAMPLED)
        cpu, wait, helper_busy = np.zeros((3, len(at_ns)))
        names, named = [None], np.zeros(len(at_ns), np.int64)
        samples = self._samples(process_index)
        lead = self._lead_thread(process_index, samples) if samples else None
        for thread in samples.threads if samples else ():
            assert samples is not None
            run = thread.start_ns.searchsorted(at_ns, "right") - 1
            until_ns = samples.until_ns + 1e9 * samples.period_s
            seen = (run >= 0) & (at_ns <= until_ns) & (thread.stack[run] != NO_CELL)
            own_cpu: Floats = thread.cpu_share[run]
            busy = own_cpu + thread.wait_share[run]
            # On a GPU, autograd's threads do the lead's work. Python code there is a layer's.
            if thread is lead or thread.name.startswith("pt_autograd"):
                seen &= (stack == UNSAMPLED) | (thread is not lead)
                stack[seen] = self._place(samples, thread.stack[run[seen]])
                cpu[seen], wait[seen] = own_cpu[seen], thread.wait_share[run[seen]]
            elif (seen := seen & (busy > helper_busy)).any():
                helper[seen] = self._place(samples, thread.stack[run[seen]])
                helper_busy[seen], named[seen] = busy[seen], len(names)
                names.append(thread.name)  # type: ignore[arg-type]
        columns = {
            "stack": stack,
            "cpu": cpu,
            "wait": wait,
            "helper": helper,
            "helper_busy": helper_busy,
        }
        helper_name = pl.Series(names, dtype=pl.String).gather(named)
        return {name: pl.Series(each) for name, each in columns.items()} | {
            "helper_name": helper_name
        }

    def _lead_thread(self, process_index: int, samples: Samples) -> ThreadRuns | None:
        """The one that makes most kinds of call. A job need not train on its main thread."""
        calls = self._tables.calls.filter(rank=self._tables.processes[process_index].rank)
        counts = dict(calls.group_by("thread").len().rows())
        own = [each for each in samples.threads if not each.name.startswith("pt_")]
        return max(
            own,
            key=lambda each: (counts.get(each.name, 0), each.name == "MainThread"),
            default=None,
        )

    def _place(self, samples: Samples, cells: Integers) -> Integers:
        distinct, which = np.unique(cells, return_inverse=True)
        places = [self._place_of(samples.stack(cell)) for cell in distinct.tolist()]
        return np.array(places, np.int64)[which]

    def _place_of(self, stack: Stack | None) -> int:
        if stack is None:
            return UNSAMPLED
        if stack not in self._places:
            self._places[stack] = len(self.stacks)
            self.stacks.append(stack)
            self._kinds.append(_kind_of(stack))
        return self._places[stack]


def _kind_of(stack: Stack) -> str:
    files = [frame.library or "" for frame in stack.frames]
    if files and files[0].startswith(_SYNCHRONIZE) and stack.frames[0].function == "synchronize":
        return "device"
    fits = (kind for kind, own in _KINDS.items() if any(file.startswith(own) for file in files))
    return next(fits, "code")


def _innermost(named: pl.DataFrame, at_ns: Integers) -> pl.Series:
    """The name of the range that began last before each instant, if it is still open then."""
    found = pl.DataFrame({"at_ns": at_ns}).join_asof(
        named.sort("start_ns"), left_on="at_ns", right_on="start_ns", check_sortedness=False
    )
    return found.select(pl.when(pl.col("at_ns") < pl.col("end_ns")).then("name")).to_series()
