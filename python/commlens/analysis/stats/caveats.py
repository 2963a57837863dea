"""What a reader must know before trusting a run's figures."""

from collections.abc import Iterable, Iterator, Sequence

import polars as pl

from commlens.analysis.hangs.findings import Finding, Link
from commlens.analysis.hangs.sentences import progress_text
from commlens.analysis.hangs.stacks import about_sampling
from commlens.analysis.ops.clocks import Clock
from commlens.backends import backend_of
from commlens.tables.job import Tables
from commlens.tables.process import ProcessState
from commlens.wording import plural, ranks_text, runs_text

ABOUT_FINDINGS = "`commlens check`"  # how the warning begins that repeats the first finding
_LISTED_RANKS = 4  # more would push the other warnings off the screen


def find_caveats(
    tables: Tables, uses: pl.DataFrame, clocks: Iterable[Clock], findings: Sequence[Finding]
) -> tuple[str, ...]:
    return (
        *_about_findings(findings),
        *_about_ranks(tables),
        *_about_events(tables, uses),
        *_about_unseen(tables),
        *_about_channels(tables),
        *_about_gaps(tables),
        *_about_clocks(clocks),
        *about_sampling(tables),
    )


def _about_findings(findings: Sequence[Finding]) -> Iterator[str]:
    if findings:
        verb = "suspects" if findings[0].suspected else "finds"
        count = "a fault" if len(findings) == 1 else f"{len(findings):,} faults, the first"
        yield f"{ABOUT_FINDINGS} {verb} {count}: {findings[0].message}"


def _about_ranks(tables: Tables) -> Iterator[str]:
    processes = tables.processes
    if gaps := tables.absent_ranks:
        yield (
            f"There is no usable record of {runs_text('rank', gaps)}, so the ops that they were in "
            "have no wait or transfer time"
        )
    for state in (ProcessState.RUNNING, ProcessState.STOPPED, ProcessState.KILLED):
        if ranks := [process.rank for process in processes if process.state is state]:
            yield f"{ranks_text(ranks).capitalize()} had not exited: {state.value}"
    if failed := [process.rank for process in processes if process.exit_code]:
        yield f"The exit status of {ranks_text(failed)} was not 0"


def _about_events(tables: Tables, uses: pl.DataFrame) -> Iterator[str]:
    def on_ranks(some: pl.DataFrame, count: str) -> str:
        ranks = some["rank"].unique().sort()
        return f"{plural(int(some[count].sum()), 'event')} on {ranks_text(ranks)}"

    if len(failed := uses.filter(pl.col("failed") > 0)):
        row = (tables.launches["status"] == "failed").arg_true().head(1)
        rank, op, error = tables.events(["rank", "op", "error"], row).row(0)
        error = (error or "").partition("\n")[0][:200]
        yield f"{on_ranks(failed, 'failed')} failed; {op} on rank {rank}: {error}"
    if len(pending := uses.filter(pl.col("pending") > 0)):
        yield f"{on_ranks(pending, 'pending')} had not been seen to end"
    if len(untimed := uses.filter(pl.col("launch_only") > 0)):
        on_gpu = any(backend_of(name).on_gpu for name in untimed["backend"].unique())
        hint = f": {advice}" if (advice := tables.advice.timing_gpu_ops) and on_gpu else ""
        yield f"Only the launch is known of {on_ranks(untimed, 'launch_only')}{hint}"
    if len(unsampled := uses.filter(pl.col("unsampled") > 0)):
        yield (
            f"{on_ranks(unsampled, 'unsampled')} were followed to their end but not timed, so the "
            "figures are of a sample of the steps. Where streams share a hardware queue, as with "
            "CUDA_DEVICE_MAX_CONNECTIONS=1, timing every step can cost a job its overlap; "
            "COMMLENS_DEVICE_TIMING=always does so all the same"
        )
    if len(dropped := uses.filter(pl.col("kernels_dropped") > 0)):
        yield (
            f"NCCL's kernel times were left out for {on_ranks(dropped, 'kernels_dropped')}, as "
            "they may be other kernels'. Those events have the times of their CUDA events, if any"
        )
    if len(unaligned := uses.filter(~pl.col("seq_aligned"))):
        yield (
            f"The numbers of {on_ranks(unaligned, 'events')} may not line up with other ranks': "
            "import commlens before init_process_group"
        )


def _about_unseen(tables: Tables) -> Iterator[str]:
    if ways := tables.unseen_ways(tables.processes):
        yield (
            f"Communication that bypasses torch's ops is not recorded, and counts as compute. In "
            f"use on {ranks_text(tables.unseen_ranks)}: {', '.join(ways)}"
        )


def _about_channels(tables: Tables) -> Iterator[str]:
    """A rank's link that has been still for longest, or else the channels that never stopped."""
    unfinished = tables.progress.filter(pl.col("status") != "ok")
    if unfinished.is_empty():
        return
    events = tables.events(["rank", "number", "op", "group", "status"])
    events = events.filter(pl.col("status") != "ok").drop("status")
    unfinished = unfinished.join(events, on=["rank", "number"]).sort(
        "rank", "number", "moved_ns", "channel", nulls_last=True
    )
    for some in unfinished.partition_by("rank")[:_LISTED_RANKS]:
        first = some.row(0, named=True)
        where = f"On rank {first['rank']}, NCCL had not finished {first['op']} on {first['group']}"
        if first["direction"] is None:
            channels = some.filter(number=first["number"])["channel"]
            yield f"{where}: still running on channel {', '.join(map(str, channels))}"
            continue
        link = Link(*(first[name] for name in Link.__dataclass_fields__))
        yield f"{where}: channel {link.channel} had {progress_text(link)}"


def _about_gaps(tables: Tables) -> Iterator[str]:
    if tables.dropped:
        setting = tables.advice.buffer_setting or "buffer"
        yield (
            f"The oldest {plural(tables.dropped, 'event')} were overwritten; "
            f"ranks are compared where all have a record. A larger {setting} keeps more"
        )


def _about_clocks(clocks: Iterable[Clock]) -> Iterator[str]:
    if unknown := [clock.rank for clock in clocks if clock.offset_s is None]:
        yield (
            f"The clock of {ranks_text(unknown)} can't be aligned with the others: the ops don't "
            "bound it from both sides, or contradict each other"
        )
