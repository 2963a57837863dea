"""Draws logs and dumps from the failures that support/failing_jobs.py recorded, as users get them:
behind a launcher's prefixes, interleaved, cut at either end, and with lines or files lost.
"""

import random
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from support.logs import PREFIXES, nccl_debug_lines

FOLDER = Path(__file__).parents[1] / "fixtures/failures"
SIZE = 4
# By fault, the rank that it is in. A link's is in none.
CULPRITS = {
    "absent": 2,
    "absent_last": 3,
    "subgroup": 3,
    "pipeline": 1,
    "raised": 1,
    "killed": 0,
    "gpu": 1,
    "timed_gpu": 3,
    "behind": 2,
    "skipped": 1,
    "size": 0,
    "link": 2,
    "cut": None,
}
RECORDED = (
    *(f"nccl-{fault}" for fault in CULPRITS),
    *(f"nccl2-{fault}" for fault in ("absent", "subgroup", "killed", "skipped", "link")),
)
CUT_LINK = (1, 2)

_TIMEOUT = r"Rank {}\] Watchdog caught.*timing out"
_COUNTED = r"Rank {}\] Received a dump signal.*completed NCCL work: \d+\."
_NCCL2 = r"\[rank={}\]\[name=\d\] Operation timed out after \d+ ms"
_ENDED = r"rank +: {} .*\n.*exitcode +: -15 \(pid: \d+\)"
# The lines that let a log name the true rank or link. The other faults leave all ranks alike.
PROOFS = {
    "nccl-absent": [_COUNTED.format(2), _TIMEOUT.format(r"\d")],
    "nccl-absent_last": [_COUNTED.format(3), _TIMEOUT.format(r"\d")],
    "nccl-subgroup": [_COUNTED.format(3), r"default_pg\) " + _TIMEOUT.format(r"\d")],
    "nccl-pipeline": [_COUNTED.format(1), _TIMEOUT.format(r"\d")],
    "nccl-raised": [r"\[rank1\]: ValueError: the batch has no labels$"],
    "nccl-killed": [r"\[0\]:\n.*time.*\n.*host.*\n.*rank +: 0 .*\n.*exitcode +: -9 \(pid: \d+\)"],
    "nccl-timed_gpu": [
        *(rf"Rank {rank}\]  failure detected.*last completed work: 6$" for rank in (0, 3)),
        _TIMEOUT.format(r"\d"),
    ],
    "nccl-behind": [_TIMEOUT.format(2), _TIMEOUT.format("[013]")],
    "nccl-skipped": [_TIMEOUT.format(1), _TIMEOUT.format("[023]")],
    "nccl-size": [_TIMEOUT.format(0), _TIMEOUT.format("[123]")],
    "nccl-cut": [
        *map(_TIMEOUT.format, (1, 2, 3)),
        r"Channel 00/\d\d :.* 3$",
        "rank 1 n[rR]anks.*[E0]$",
    ],
    "nccl2-absent": [_NCCL2.format(r"\d"), _ENDED.format(2)],
}
PROOFS["nccl2-killed"] = PROOFS["nccl-killed"]


class Drawn(NamedTuple):
    """What is true of a drawn input."""

    name: str
    guilty: set[int]  # no other rank may be put at fault
    is_provable: bool  # what is left of it still points to the true rank or link


def guilty_in(name):
    fault = name.partition("-")[2]
    return set() if fault in ("link", "cut") else {CULPRITS[fault]}


def streams_of(name):
    """Each process's writes, in its order. The launcher's are under None."""
    streams, rank = {}, None
    if name.endswith("cut"):  # the emulator prints no NCCL_DEBUG lines
        for each in range(SIZE):
            streams[each] = [[line] for line in nccl_debug_lines(each, hosts=2, gpus=2)]
    for line in (FOLDER / name / "job.log").read_text().splitlines():
        if prefix := re.match(r"\[rank(\d)\]:", line):
            rank = int(prefix[1])
        elif re.match(r"[WE]\d{4} ", line):
            rank = None
        writes = streams.setdefault(rank, [])
        if prefix or not writes:
            writes.append([])
        writes[-1].append(line)
    return streams


def draw_log(seed, directory):
    draw = random.Random(seed)
    name = RECORDED[seed % len(RECORDED)]
    streams, prefix = streams_of(name), draw.choice(list(PREFIXES.values()))
    if draw.random() < 0.2:  # a rank's output went elsewhere
        streams.pop(draw.randrange(SIZE), None)
    launcher = [line for write in streams.pop(None, []) for line in write]
    lines = []
    while streams := {rank: writes for rank, writes in streams.items() if writes}:
        rank = draw.choice(list(streams))
        lines += [prefix.format(rank=rank) + line for line in streams[rank].pop(0)]
        lines += ["step 3 | loss 2.71"] * (draw.random() < 0.2)
    lines += [prefix.format(rank=0) + line for line in launcher]

    lost, joined = draw.choice([0, 0, 0.05, 0.3]), draw.choice([0, 0, 0.03])
    text = "".join(
        line + "\n" * (draw.random() >= joined) for line in lines if draw.random() >= lost
    )
    first, last = sorted(draw.choices(range(len(text)), k=2))
    text = draw.choice([text, text, text[first:], text[:last], text[first:last]])
    directory.mkdir()
    (directory / "job.log").write_text(text)
    proofs = [re.search(each, text, re.MULTILINE) for each in PROOFS.get(name, ())]
    return Drawn(name, guilty_in(name), bool(proofs) and all(proofs))


def draw_dumps(seed, directory):
    """Copies all the dumps of a failure, or some of them, and may cut one short."""
    draw = random.Random(seed)
    names = [name for name in RECORDED if (FOLDER / name / "dump_0").exists()]
    name = names[seed % len(names)]
    kept = set(draw.sample(range(SIZE), draw.choice([SIZE, SIZE - 1, SIZE - 1, 2, 1])))
    directory.mkdir()
    for rank in kept:
        shutil.copy(FOLDER / name / f"dump_{rank}", directory)
    if len(kept) > 1 and draw.random() < 0.2:
        path = directory / f"dump_{kept.pop()}"
        path.write_bytes(path.read_bytes()[: draw.randrange(500, 1500)])
    guilty = guilty_in(name)
    is_provable = bool(guilty) and not name.endswith("-gpu") and len(kept) == SIZE
    return Drawn(name, guilty, is_provable)
