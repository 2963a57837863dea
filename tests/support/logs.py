"""Makes up the lines that ProcessGroupNCCL's watchdog prints, which needs a GPU."""

VERSIONS = ("2.1", "2.2", "2.3", "2.4", "2.5", "2.9")


def _head(version, rank):
    if version == "2.1":
        return "[E ProcessGroupNCCL.cpp:475] "
    stamp = "" if version < "2.4" else "104 13:58:48.123456789"
    return f"[rank{rank}]:[E{stamp} ProcessGroupNCCL.cpp:607] "


def _group(version, rank):
    return {
        "2.3": f"[PG 0 Rank {rank}]",
        "2.4": f"[PG 0 (default_pg) Rank {rank}]",
        "2.5": f"[PG ID 0 PG GUID 0(default_pg) Rank {rank}]",
        "2.9": f"[PG ID 0 PG GUID 0(default_pg) Rank {rank}]",
    }.get(version, f"[Rank {rank}]")


def _counts(version, launched, finished):
    work = "work" if version == "2.9" else "NCCL work"
    return f"last enqueued {work}: {launched}, last completed {work}: {finished}"


def timeout_lines(rank, version="2.9", op="ALLREDUCE", seq=812, elements=1024):
    head = _head(version, rank)
    work = (
        f"WorkNCCL(SeqNum={seq}, OpType={op}, NumelIn={elements}, NumelOut={elements}, "
        "Timeout(ms)=600000) ran for 600042 milliseconds before timing out."
    )
    caught = f"[Rank {rank}] Watchdog caught collective operation timeout: {work}"
    yield head + caught
    counts = _counts(version, seq, seq - 1)
    if version == "2.9":
        failure = f"failure detected by watchdog at work sequence id: {seq} PG status: {counts}"
        yield f"{head}{_group(version, rank)}  {failure}"
    elif version >= "2.3":
        yield f"{head}{_group(version, rank)} Timeout at NCCL work: {seq}, {counts}."
    yield f"{head}[Rank {rank}] To avoid data inconsistency, we are taking the entire process down."
    yield f"{head}{_group(version, rank)} watchdog thread terminated with exception: {caught}"
    yield f"  what():  {_group(version, rank)} watchdog thread terminated with exception: {caught}"


def signalled_line(rank, launched, finished):
    """Of a rank that only heard of another's timeout."""
    counts = _counts("2.5", launched, finished).replace("last", "Last", 1)
    return f"{_head('2.9', rank)}{_group('2.9', rank)} Received a dump signal. {counts}."
