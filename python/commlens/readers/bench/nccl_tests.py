"""Reads the tables that the programs of nccl-tests print, one after another."""

import re
from collections import Counter

from commlens.errors import InputError
from commlens.readers.bench.results import Program, Result

HEAD = re.compile(r"#\s+size\s+count\s+type\b.{0,200}\bbusbw\b")
_MARKUP = re.compile(r"\x1b\[[\d;]*m|\[\d+,\d+\]<std(out|err)>:|NCCL version \d\S*\n")
# A row is printed in parts, so NCCL's own lines can follow any of its cells without a space.
_NCCL_LINE = re.compile(
    r"(?:\[[\d :.-]{8,30}\] |(?<![\w./+-]))([\w./+-]+):\d+:\d+ \[-?\d+\] .{0,200}?NCCL [A-Z]+.*\n"
)
_CELL = re.compile(r"N/A|-?[\d.]*(e[+-]\d\d)?")
_PROGRAM = re.compile(r"\b([a-z_]{3,20})_perf")
_RANK = re.compile(r"#\s+Rank\s+(\d{1,7})\b(?:\s+Group\s+(-?\d{1,10}))?")
_HOST = re.compile(r" Pid\s+\d+ on\s+(\S+) device ")
_ROW = re.compile(r"(?<!\S)(\d{1,18})\s+(\d{1,18})\s+([a-z]\w*)(?:\s|$)(.*)")
_RESOLUTION = 0.01  # GB/s, as two decimals are printed
_MOST_HOST_CHARACTERS = 253  # as in DNS


def programs_in_text(text: str) -> list[Program]:
    programs: list[Program] = []
    name, groups = None, dict[int, str | None]()  # by rank
    columns: list[str] = []  # of the table that is open
    cells: list[str] = []  # of a row that may go on in the next line
    lines = _without_nccl_lines(_MARKUP.sub("", "\n".join([*text.splitlines(), ""]))).splitlines()
    for number, line in enumerate(lines, start=1):
        row = _ROW.search(line) if columns and "#" not in line else None
        if cells and (row or "#" in line or len(cells) >= len(columns)):
            raise InputError(f"its row for {cells[0]} bytes is incomplete or garbled")
        if found := HEAD.search(line):
            columns = line[found.start() + 1 :].split()
            if "busbw" not in columns:
                raise InputError(f"its headings at line {number} are garbled")
            columns = columns[: columns.index("busbw") + 2]
            # The figures are those of the first rank's communicator.
            ranks = Counter(groups.values())[groups[min(groups)]] if groups else 0
            ranks = ranks or (programs[-1].ranks if programs else 0)
            programs.append(Program(name, ranks, f"the table at line {number}", _RESOLUTION))
            name, groups = None, {}
        elif found := _RANK.search(line):
            groups[int(found[1])] = found[2]
        elif (found := _PROGRAM.search(line)) and "concluded" not in line:
            name = found[1]
        elif "Avg bus bandwidth" in line:
            columns = []
        elif row or cells:
            cells += [*row.groups()[:3], *row[4].split()] if row else line.split()
            if result := _result(columns, cells):
                programs[-1].results.append(result)
                cells = []
    return programs  # a run that was cut off may end in part of a row


def _without_nccl_lines(text: str) -> str:
    """Only the hosts' names tell where a cell such as `-1` ends, and one such as `0a3f` begins."""
    hosts = {host.partition(".")[0] for host in _HOST.findall(text)}

    def cell_before(line: re.Match[str]) -> str:
        word = line[1]
        starts = range(max(len(word) - _MOST_HOST_CHARACTERS, 0), len(word))
        cell = next((word[:at] for at in starts if word[at:] in hosts), word)
        return found[0] if (found := _CELL.match(cell)) else ""

    return _NCCL_LINE.sub(cell_before, text)


def _result(columns: list[str], cells: list[str]) -> Result | None:
    """Null unless its figures are there. The last may have been cut short, so one must follow."""
    if "redop" in columns and len(cells) > 3 and not cells[3].isalpha():  # left blank, at times
        cells = [*cells[:3], "none", *cells[3:]]
    row = dict(zip(columns, cells, strict=False))
    try:
        result = Result(
            size_bytes=int(row["size"]),
            elements=int(row["count"]),
            dtype=row["type"],
            reduces=row.get("redop", "none") != "none",
            has_root=row.get("root", "-1") != "-1",
            time_us=None if "cputime" in row else float(row["time"]),
            algbw=float(row["algbw"]),
            busbw=float(row["busbw"]),
            wrong=float(row.get("#wrong", "0").replace("N/A", "0")),
        )
    except (KeyError, ValueError):
        return None
    return result if len(cells) >= len(columns) and result.is_sound else None
