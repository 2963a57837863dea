"""Turns exported events back into the tables of one attempt."""

import dataclasses
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from commlens.errors import InputError, nothing_usable
from commlens.readers import common
from commlens.readers.exports import PARQUET_MAGIC
from commlens.readers.files import chunks_of, naming
from commlens.readers.progress import Tick
from commlens.readers.protocol import Request
from commlens.record import layout
from commlens.record.callers import caller_fields
from commlens.record.fields import MAX_RANKS
from commlens.record.stacks import Frame, Stack, library_in, stack_of
from commlens.tables.job import Advice, Tables
from commlens.tables.process import Process
from commlens.tables.schemas import CALL_SCHEMA, FIELDS, LAUNCH_SCHEMA, STEP_SCHEMA
from commlens.tables.store import FrameStore

_MORE = {"stack": pl.List(pl.String), "host": pl.String(), "unix_ns": pl.Int64()}
_SCHEMA = pl.Schema({name: (LAUNCH_SCHEMA | CALL_SCHEMA | _MORE)[name] for name in FIELDS})
_NEEDED = ("rank", "number", "op", "backend", "launch_ns", "status", "timing")
_KEYWORDS = ("op", "backend", "origin", "device", "dtype", "status", "timing")
_FRAME = re.compile(r"(.*):(\d{1,9}) (.*)", re.DOTALL)
_FREE_ROWS = 100_000  # beyond these, an event's times take a byte of a Parquet file at least
_MOST_LINE_BYTES = 64 * 2**20  # bounds the memory for a file without line ends
_BATCH_ROWS = 200_000  # bounds the memory for shapes and stacks, which repeat in each row
# Processes read their host's two clocks at different moments, so their offsets differ a little.
_SAME_CLOCK_NS = 10**6


def read_exports(paths: Sequence[Path], request: Request) -> Tables:
    warnings = request.warnings
    if request.attempt not in (None, 1):
        raise InputError(f"there is no attempt {request.attempt}: an export holds one")
    stacks: dict[int, Stack] = {}
    parts: list[tuple[pl.DataFrame, pl.DataFrame]] = []
    seen: dict[tuple[str | None, int], Path] = {}
    for path in paths:
        try:
            with naming(path):
                own = [_split(batch, stacks) for batch in _batches(path, request.tick)]
        except InputError as error:
            warnings.append(str(error))
            continue
        for key in {key for _, calls in own for key in calls["world", "rank"].unique().rows()}:
            if seen.setdefault(key, path) != path:
                raise InputError(
                    f"{seen[key]} and {path} both have rank {key[1]}; name one of them"
                )
        parts += own
    if not seen:
        raise nothing_usable(warnings or [f"{paths[0]} holds no event"])
    launches, calls = map(pl.concat, zip(*parts, strict=True))
    worlds = {
        name: dataclasses.replace(_tables(launches, own, stacks, warnings), world=name, role=name)
        for (name,), own in calls.group_by("world", maintain_order=True)
    }
    if len(worlds) > 1 and request.world not in (None, *worlds):
        raise InputError(f"there is no world {request.world}, only {', '.join(map(str, worlds))}")
    chosen = worlds.pop(request.world if request.world in worlds else next(iter(worlds)))
    return dataclasses.replace(chosen, other_worlds=tuple(worlds.values()))


def _batches(path: Path, tick: Tick) -> Iterator[pl.DataFrame]:
    with path.open("rb") as file:
        is_parquet = file.read(len(PARQUET_MAGIC)) == PARQUET_MAGIC
    try:
        yield from map(_checked, _of_parquet(path) if is_parquet else _of_lines(path, tick))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        cause = str(error).partition("\n")[0][:200]
        raise InputError(f"it is damaged, or not an export of commlens ({cause})") from error


def _of_parquet(path: Path) -> Iterator[pl.DataFrame]:
    with path.open("rb") as file:
        events = pl.scan_parquet(file)
        rows, names = events.select(pl.len()).collect().item(), events.collect_schema()
        if rows > _FREE_ROWS + path.stat().st_size:
            raise InputError(f"its {rows:,} rows are past the limit for a file of its size")
        # An older export lacks the newer fields.
        columns = (
            (pl.col(name) if name in names else pl.lit(None)).cast(dtype).alias(name)
            for name, dtype in _SCHEMA.items()
        )
        events = events.with_columns(columns).select(FIELDS)
        for first in range(0, rows, _BATCH_ROWS):
            yield events.slice(first, _BATCH_ROWS).collect()


def _of_lines(path: Path, tick: Tick) -> Iterator[pl.DataFrame]:
    rest = b""
    for chunk in chunks_of(path, tick, size=2**24):
        lines, _, rest = (rest + chunk).rpartition(b"\n")
        if len(rest) > _MOST_LINE_BYTES:
            raise InputError(f"a line of it is past the limit of {_MOST_LINE_BYTES // 2**20} MiB")
        if lines.strip():
            yield pl.read_ndjson(io.BytesIO(lines), schema=_SCHEMA)
    if rest.strip():
        if not rest.rstrip().endswith(b"}"):
            raise InputError("it is truncated")
        yield pl.read_ndjson(io.BytesIO(rest), schema=_SCHEMA)


def _checked(events: pl.DataFrame) -> pl.DataFrame:
    events = events.with_columns(
        pl.col(name).replace({each: common.keyword_of(each) for each in values})
        for name in _KEYWORDS
        if (values := events[name].drop_nulls().unique().to_list())
    )
    times = pl.selectors.ends_with("_ns") | pl.selectors.by_name("number", "seq", "step")
    sound = {
        **{f"a {name}": pl.col(name).is_not_null() for name in _NEEDED},
        "a known status": pl.col("status").is_in(layout.STATUSES),
        "a known timing": pl.col("timing").is_in(layout.TIMINGS),
        "ranks in range": pl.all_horizontal(
            pl.col("rank", "group_size", "peer", "root").is_between(0, MAX_RANKS).fill_null(True)
        ),
        "times and numbers in range": pl.all_horizontal(times.is_between(0, 2**62).fill_null(True)),
    }
    for what, holds in sound.items():
        if not events.select(holds.all()).item():
            raise InputError(f"an event in it is without {what}")
    return events


def _split(events: pl.DataFrame, stacks: dict[int, Stack]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Splits exported events into launches and calls, which a `key` joins."""
    shared = [name for name in FIELDS if name not in LAUNCH_SCHEMA and name != "unix_ns"]
    events = events.with_columns(key=pl.struct(pl.col(shared).hash()).hash())
    calls = events.unique("key", maintain_order=True).select("key", *shared)
    callers = []
    for site, texts, thread in calls.select("site", "stack", "thread").rows():
        stack = stack_of(map(_frame, filter(None, texts))) if texts else None
        stacks |= {stack.id: stack} if stack else {}
        fields = caller_fields(site, stack, thread, "", None)
        callers.append((fields["stack_id"], fields["where"]))
    more = pl.DataFrame(callers, {"stack_id": pl.Int64, "where": pl.String}, orient="row")
    launches = events.drop(shared).with_columns(process=events["rank"])
    return launches, calls.drop("stack").hstack(more)


def _frame(text: str) -> Frame:
    found = _FRAME.fullmatch(text)
    file, line, function = found.groups() if found else (text, "0", "")
    return Frame(file, int(line), function, library_in(file))


def _tables(
    launches: pl.DataFrame, calls: pl.DataFrame, stacks: dict[int, Stack], warnings: list[str]
) -> Tables:
    calls = calls.unique("key", maintain_order=True)
    calls = calls.with_columns(call=pl.int_range(pl.len(), dtype=pl.Int64))
    launches = launches.join(calls.select("key", "call"), on="key").sort("process", "number")
    if launches.select(pl.struct("process", "number").is_duplicated().any()).item():
        raise InputError("the export has two events of one rank and number, as of two runs")
    null = pl.lit(None, pl.Int64)
    launches = launches.with_columns(
        pl.col("future_taken", "dispatching").fill_null(False),
        source=null,
        forward=null,
        abandoned=False,
    )
    # An export has no step boundaries, so a step ends with its last op.
    last_ns = pl.coalesce("end_ns", "launch_ns").max()
    steps = launches.drop_nulls("step").group_by("step", rank="process").agg(end_ns=last_ns)
    processes = _processes(launches, calls, steps)
    sizes = calls.group_by("group_id").agg(
        pl.col("group_size").max(), pl.col("rank").unique().sort()
    )
    return Tables(
        store=FrameStore(launches.select(*LAUNCH_SCHEMA), [each.rank for each in processes]),
        calls=calls.with_columns(exception_function=pl.lit(None, pl.String)).select(*CALL_SCHEMA),
        stacks=stacks,
        processes=processes,
        world_size=max(
            processes[-1].rank + 1, int(sizes["group_size"].fill_null(0).to_numpy().max())
        ),
        members={
            name: common.runs_of(ranks) for name, size, ranks in sizes.rows() if len(ranks) == size
        },
        steps=steps.with_columns(start_ns=null).select(*STEP_SCHEMA).sort("rank", "step"),
        advice=common.RECORDER_ADVICE if (calls["origin"] == "c10d").any() else Advice(),
        warnings=tuple(warnings),
    )


def _processes(
    launches: pl.DataFrame, calls: pl.DataFrame, steps: pl.DataFrame
) -> tuple[Process, ...]:
    """Ranks share a clock if they are on one host, and it is as far from the wall clock on each."""
    offsets = launches.group_by("process").agg(
        offset=(pl.col("unix_ns") - pl.col("launch_ns")).max()
    )
    hosts = dict(calls.group_by("rank").agg(pl.col("host").first()).rows())
    counts = dict(steps.group_by("rank").agg(pl.col("step").max() + 1).rows())
    firsts: dict[str, tuple[int, int]] = {}
    processes = []
    for rank, offset_ns in offsets.sort("process").rows():
        host, owner = hosts[rank] or "", rank
        if host and offset_ns:
            first, first_ns = firsts.setdefault(host, (rank, offset_ns))
            owner = first if abs(offset_ns - first_ns) < _SAME_CLOCK_NS else rank
        processes.append(
            Process(
                rank,
                host,
                clock=f"export {owner}",
                unix_offset_ns=offset_ns or 0,
                steps=counts.get(rank, 0),
            )
        )
    return tuple(processes)
