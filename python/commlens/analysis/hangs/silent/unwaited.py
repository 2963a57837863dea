"""Finds asynchronous ops whose Work is dropped without a wait, while the optimizer steps on."""

from collections.abc import Iterator

import polars as pl

from commlens.analysis.hangs.findings import Advice, Finding, advice_fields
from commlens.analysis.hangs.job import Job
from commlens.analysis.hangs.places import about_op
from commlens.record.purposes import call_text
from commlens.tables.ops import REDUCTIONS, elements
from commlens.tables.process import ProcessState
from commlens.wording import plural, ranks_text

_EXAMINED = 8  # lines, each of which costs a read of one rank's phases

_OF_GRADIENTS = Advice(
    "An op with async_op=True returns at once, and its result is only there after wait().",
    "Keep the Work that it returns and call wait() before the gradients are read, or drop "
    "async_op=True.",
)
_OF_OTHERS = Advice(
    _OF_GRADIENTS.cause + " The record doesn't show whether the job reads this one's.",
    "Call wait() on its Work before its tensors are read or written. To overlap it with the next "
    "step, wait there.",
)


def find_unwaited(job: Job) -> Iterator[Finding]:
    launches = job.tables.launches
    if not (launches["abandoned"] | ~launches["waited"]).any():
        return
    names = ["rank", "op", "site", "purpose", "group_id", "group_size", "device", "async_op"]
    names += ["waited", "abandoned", "status", "launch_ns", "end_ns"]
    events = job.tables.events(names).with_row_index("index")
    dropped = _dropped(job, events)
    lines = dropped.group_by("op", "site", maintain_order=True).agg(pl.col("rank").unique().sort())
    for op, site, ranks in lines.head(_EXAMINED).rows():
        own = dropped.filter(pl.col("site").eq_missing(site), op=op)
        # The rank that is furthest ahead of its peers has the most ops in flight.
        waited_ns = (pl.col("end_ns") - pl.col("launch_ns")).sum()
        rank = own.group_by("rank").agg(waited_ns).sort("end_ns", "rank")["rank"][-1]
        if finding := _finding(job, ranks, own.filter(rank=rank), events.filter(rank=rank)):
            yield finding


def _dropped(job: Job, events: pl.DataFrame) -> pl.DataFrame:
    """The ops that can no longer be waited for, and that an optimizer's step has followed."""
    finished = [
        rank
        for rank, process in job.processes.items()
        if process.state is ProcessState.EXITED and not process.exit_code
    ]
    last_steps = job.tables.optimizer_steps.group_by("rank").agg(stepped_ns=pl.max("end_ns"))
    return (
        events.filter(
            pl.col("abandoned") | pl.col("rank").is_in(finished),
            ~pl.col("waited"),
            ~pl.col("op").is_in(["send", "barrier"]),  # which have no result
            pl.col("purpose").ne_missing("ddp_join"),  # whose result only a joined rank reads
            pl.col("status") != "failed",
            pl.col("group_size") > 1,
        )
        .join(last_steps, on="rank", maintain_order="left")
        .filter(pl.col("launch_ns") < pl.col("stepped_ns"))
    )


def _with_what_follows(job: Job, dropped: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
    """Adds the next optimizer's step to each op, and the next op of its group that is awaited."""
    index = job.process_index(dropped["rank"][0])
    phases = job.tables.phases(slice(index, index + 1))
    steps = phases.filter(phase="optimizer").select(
        step_ns="start_ns",
        step_end_ns="end_ns",
        reached_ns=pl.when(dropped["device"][0] == "cpu")
        .then("start_ns")
        .otherwise("device_start_ns"),
    )
    if steps.is_empty():  # a compiled optimizer has no phase
        ends = job.tables.optimizer_steps.filter(rank=dropped["rank"][0])
        steps = ends.select(
            step_ns="end_ns", step_end_ns="end_ns", reached_ns=pl.lit(None, pl.Int64)
        )
    waited = events.filter("waited").select(
        "group_id",
        next_ns="launch_ns",
        next_is_own=pl.col("async_op") & pl.col("purpose").is_null(),
    )
    return (
        dropped.sort("launch_ns")
        .join_asof(
            steps.sort("step_end_ns"),
            left_on="launch_ns",
            right_on="step_end_ns",
            strategy="forward",
        )
        .join_asof(
            waited.sort("next_ns"),
            left_on="launch_ns",
            right_on="next_ns",
            by="group_id",
            strategy="forward",
            check_sortedness=False,
        )
        .with_columns(is_followed=(pl.col("next_ns") < pl.col("step_ns")).fill_null(False))
    )


def _finding(
    job: Job, ranks: list[int], dropped: pl.DataFrame, events: pl.DataFrame
) -> Finding | None:
    ops, is_on_gpu = _with_what_follows(job, dropped, events), dropped["device"][0] != "cpu"
    if is_on_gpu:
        # A group's asynchronous ops share a stream, so a wait for the last is a wait for all.
        ops = ops.filter(~(pl.col("is_followed") & pl.col("next_is_own").fill_null(False)))
    if ops.is_empty():
        return None
    [row] = job.rows(job.events[ops["index"][:1]])
    in_flight = int((ops["end_ns"] > ops["reached_ns"]).sum())
    # A GPU may also have been synchronised, and a later op may have outlasted this one.
    is_race = in_flight > 0 or not (is_on_gpu or ops["is_followed"].all())
    is_sure = is_race and row.op in REDUCTIONS and _has_the_gradients(job, row.rank, ops)
    stack = job.stack_of(row)
    function = stack.frames[stack.user_frames[0]].name if stack and stack.user_frames else None
    inside = f", in {function}()," if function and function != "<module>" else ""
    step = job.step_of(row)
    message = (
        f"On {ranks_text(ranks)}, {call_text(row.op, row.purpose, row.module, row.where)}{inside} "
        f"is never waited for, and the optimizer steps on: "
        f"{'at least ' * bool(job.tables.left_out or job.tables.dropped)}{plural(len(ops), 'time')}"
        f"{'' if step is None else f', first in step {step}'}."
    )
    if in_flight:
        message += (
            f" On rank {row.rank}, {in_flight:,} of those were still in flight when the optimizer "
            "began."
        )
    return Finding(
        kind="mismatch",
        field="unwaited",
        ranks=tuple(ranks),
        message=message,
        suspected=not is_sure,
        **about_op(job, row),
        **advice_fields(_OF_GRADIENTS if is_sure else _OF_OTHERS),
    )


def _has_the_gradients(job: Job, rank: int, ops: pl.DataFrame) -> bool:
    """Whether some step's ops carry most of what an optimizer updates, as no metric does."""
    shapes = job.tables.events(["input_shapes"], ops["index"]).to_series().to_list()
    sizes = pl.Series([elements(each) or 0 for each in shapes])
    most = ops.select("step_ns", elements=sizes).group_by("step_ns").sum()["elements"].max()
    updated = [run.hooked + run.plain + run.assigned for run in job.processes[rank].updates]
    return isinstance(most, int) and any(0 < each < 2 * most for each in updated)
