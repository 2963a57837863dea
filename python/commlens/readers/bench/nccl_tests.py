"""Reads what the programs of nccl-tests print, one after another, as a baseline."""

import math
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass, field

from commlens.errors import InputError
from commlens.readers.common import dtype_of, op_of
from commlens.tables.bench import SCHEMA, Bench, Measurement
from commlens.tables.ops import OPS, bus_factor

HEAD = re.compile(r"#\s+size\s+count\s+type\b.*\bbusbw\b")
# NCCL's own lines can fall into the middle of a row.
_NOISE = re.compile(r"\x1b\[[\d;]*m|(?<![\w.-])[\w.-]+:\d+:\d+ \[\d+\] [^\n]*?NCCL [A-Z]+[^\n]*\n")
_PROGRAM = re.compile(r"\b([a-z_]{3,20})_perf")
_RANK = re.compile(r"#\s+Rank\s+(\d{1,7})\b")
_ROW = re.compile(r"(?<!\S)(\d{1,18})\s+(\d{1,18})\s+([a-z]\w*)\s(.*)")
_LEAST_EXACT = 1.0  # GB/s; below it, the two decimals that are printed say too little


@dataclass
class _Program:
    """The table that one program, such as all_reduce_perf, printed."""

    name: str | None
    ranks: int
    columns: list[str]
    line: int
    rows: list[dict[str, str]] = field(default_factory=list)


def parse_nccl_tests(text: str, file_name: str) -> Bench:
    """Takes the out-of-place figures, and the median where a size was run more than once."""
    programs = [each for each in _programs(text) if each.rows]
    if not programs:
        raise InputError("it has nccl-tests' headings, but no result")
    if len(sizes := sorted({each.ranks for each in programs})) > 1:
        raise InputError(f"it has runs on {sizes[0]} and on {sizes[1]} ranks; split it into files")
    if sizes[0] < 2:
        raise InputError("it lists fewer than two ranks under 'Using devices'")
    alike: dict[tuple[str, int], list[Measurement]] = defaultdict(list)
    for program in programs:
        op = _op_of(program, file_name if len(programs) == 1 else "")
        for row in program.rows:
            if measurement := _measurement(op, row, program.ranks):
                alike[op, measurement.bytes].append(measurement)
    if not alike:
        raise InputError("none of its results has a size and a time")
    results = []
    for runs in alike.values():
        time_s = statistics.median_low(each.time_s for each in runs)
        results.append(next(each for each in runs if each.time_s == time_s))
    dtype = programs[0].rows[0].get("type", "float")
    return Bench(SCHEMA, "nccl", sizes[0], dtype_of([dtype]) or dtype, tuple(results))


def _programs(text: str) -> list[_Program]:
    programs: list[_Program] = []
    name, ranks, is_open = None, set[int](), False
    lines = _NOISE.sub("", text).splitlines()
    for number, line in enumerate(lines, start=1):
        if found := HEAD.search(line):
            columns = line[found.start() + 1 :].replace("cputime", "time").split()
            if "busbw" not in columns:
                raise InputError(f"its headings at line {number} are garbled")
            known = len(ranks) or (programs[-1].ranks if programs else 0)
            programs.append(_Program(name, known, columns[: columns.index("busbw") + 2], number))
            name, ranks, is_open = None, set(), True
        elif found := _RANK.search(line):
            ranks.add(int(found[1]))
        elif (found := _PROGRAM.search(line)) and "concluded" not in line:
            name = found[1]
        elif "Avg bus bandwidth" in line:
            is_open = False
        elif is_open and "#" not in line and (found := _ROW.search(line)):
            cells = [*found.groups()[:3], *found[4].split()]
            if row := _row(programs[-1].columns, cells):
                programs[-1].rows.append(row)
            elif number < len(lines):  # a run that was cut off ends in part of a row
                raise InputError(f"its row for {found[1]} bytes is incomplete or garbled")
    return programs


def _row(columns: list[str], cells: list[str]) -> dict[str, str] | None:
    """Null unless its figures are there. The last may have been cut short, so one must follow."""
    if "redop" in columns and len(cells) > 3 and not cells[3].isalpha():  # left blank, at times
        cells.insert(3, "none")
    row = dict(zip(columns, cells, strict=False))
    try:
        figures = [float(row[name]) for name in ("time", "algbw", "busbw")]
    except (KeyError, ValueError):
        return None
    return row if len(row) == len(columns) and all(0 <= x < 1e15 for x in figures) else None


def _op_of(program: _Program, file_name: str) -> str:
    """Older versions don't print their name. Most can then be told by their columns."""
    if program.name:
        return op_of(program.name) or program.name
    if (named := op_of(file_name)) and named != "barrier":
        return named
    row = max(program.rows, key=lambda row: float(row["algbw"]))
    reduces, rooted = row.get("redop", "none") != "none", row.get("root", "-1") != "-1"
    ratio = float(row["busbw"]) / max(float(row["algbw"]), 1e-9)
    candidates = {
        (True, False): ["all_reduce", "reduce_scatter", "send"],
        (True, True): ["reduce"],
        (False, True): ["broadcast", "gather", "scatter"],
        (False, False): ["all_gather", "all_to_all"],
    }[reduces, rooted]
    factors = {op: bus_factor(op, program.ranks) or 0 for op in candidates}
    fits = [op for op, factor in factors.items() if math.isclose(ratio, factor, rel_tol=0.003)]
    if len(fits) != 1:
        raise InputError(
            f"it doesn't say which program made the table at line {program.line}; "
            "put a line with its name, such as all_gather_perf, before that"
        )
    return fits[0].replace("send", "send_recv")


def _measurement(op: str, row: dict[str, str], ranks: int) -> Measurement | None:
    size_bytes, time_s = int(row["size"]), float(row["time"]) / 1e6
    if not size_bytes or time_s < 1e-12:
        return None
    algbw, busbw = size_bytes / time_s, float(row["busbw"]) * 1e9
    if busbw < _LEAST_EXACT * 1e9:
        busbw = algbw * ((bus_factor(op, ranks) if op in OPS else None) or 1)
    wrong = row.get("#wrong", "0")
    count = int(row["count"])
    return Measurement(
        op, size_bytes, count, time_s, algbw, busbw, int(wrong[:18]) if wrong.isdecimal() else 0
    )
