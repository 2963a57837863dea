"""Makes up the output of NCCL's RAS client, for a job of one process on each GPU."""

import json
from collections import defaultdict

GPUS = 4  # of a host
OPS = ("Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllReduce")


def _place(rank):
    return {"host": f"192.0.2.{rank // GPUS + 1}", "pid": 7000 + rank, "cuda_dev": rank % GPUS}


def _hash(index):
    return f"{0xABC0 + index:016x}"


def ras_json(communicators, dead=(), errors=None):
    """A communicator maps each global rank to its count of all-reduces, or to counts by op."""
    listed = []
    for index, counts in enumerate(communicators):
        ranks, missing = [], []
        for own, (rank, count) in enumerate(counts.items()):
            entry = {"rank": own, **_place(rank), "nvml_dev": rank % GPUS}
            if rank in dead:
                missing.append(entry | {"status": {"unresponsive": True, "considered_dead": True}})
            else:
                by_op = count if isinstance(count, dict) else {"AllReduce": count}
                status = {"init_state": 0, "async_error": (errors or {}).get(rank, 0)}
                launched = dict.fromkeys(OPS, 0) | by_op
                ranks.append(entry | {"status": status, "collective_counts": launched})
        name = f"0x{_hash(index).lstrip('0')}"
        listed.append({"hash": name, "size": len(counts), "ranks": ranks, "missing_ranks": missing})
    answer = {"nccl_version": "2.29.2", "communicators_count": len(listed), "communicators": listed}
    return json.dumps(answer, indent=2) + "\n"


def ras_text(communicators, dead=(), version=27, given_up=True):
    """As `ras_json`. Like NCCL, it names only a single rank, or up to a quarter of them.

    Until NCCL has `given_up` on the dead, it only says that they gave no answer.
    """
    size = len({rank for counts in communicators for rank in counts})
    lines = [f"NCCL version 2.{version}.3 compiled with CUDA 12.8", "", "Job summary", "=" * 11, ""]
    lines += ["  Nodes  Processes         GPUs  Processes     GPUs"]
    lines += ["(total)   per node  per process    (total)  (total)"]
    lines += [f"{size // GPUS:7}  {GPUS:9}  {1:11}  {size:9}  {size:7}", ""]
    lines += ["Communicators... (0.01s)", "=" * 13, ""]
    for index, counts in enumerate(communicators):
        cells = (1, 1, GPUS, len(counts), len(counts), "RUNNING")
        lines.append(f"{index:5}{''.join(f'  {cell:>8}' for cell in cells)}  MISMATCH")
    lines += ["", "Errors", "======", ""]
    for rank in dead:
        if given_up:
            lines += [
                "DEAD",
                "  1 job process is considered dead (unreachable via the RAS network)",
            ]
        else:
            lines += ["INCOMPLETE", "  Missing communicator data from 1 job process"]
        lines += [
            "  Process {pid} on node {host} managing GPU {cuda_dev}".format(**_place(rank)),
            "",
        ]
        for index, counts in enumerate(communicators):
            if rank in counts:
                own = list(counts).index(rank)
                lines += [f"#{index}-0 ({_hash(index)}) INCOMPLETE"]
                lines += ["  Missing communicator data from 1 rank"]
                lines += [
                    f"  The missing rank: {own}" if version < 26 else _rank_line(own, rank),
                    "",
                ]
    lines += ["Warnings", "========", ""]
    for index, counts in enumerate(communicators):
        lines += _mismatch(index, counts, "AllReduce" if version > 25 else "collective")
    return "\n".join(lines) + "\n"


def _rank_line(own, rank, predicate=""):
    place = "GPU {cuda_dev} managed by process {pid} on node {host}".format(**_place(rank))
    return f"  Rank {own} {predicate}-- {place}"


def _mismatch(index, counts, op):
    cohorts = defaultdict(list)
    for own, (rank, count) in enumerate(counts.items()):
        cohorts[count].append((own, rank))
    if len(cohorts) == 1:
        return
    yield f"#{index}-0 ({_hash(index)}) MISMATCH"
    yield f"  Communicator ranks have different {op} operation counts"
    for count, ranks in sorted(cohorts.items(), key=lambda cohort: -len(cohort[1])):
        launched = f"launched up to operation {count}" if count else "not launched any operations"
        if len(ranks) == 1:
            yield _rank_line(*ranks[0], f"has {launched} ")
        else:
            yield f"  {len(ranks)} ranks have {launched}"
            yield from (_rank_line(*each) for each in ranks if 4 * len(ranks) <= len(counts))
    yield ""
