"""Makes up the lines of other versions of torch than the installed one, and those of NCCL."""

VERSIONS = ("2.1", "2.2", "2.3", "2.4", "2.5", "2.9")
NCCL_VERSIONS = ("2.10.3", "2.14.3", "2.19.3", "2.21.5", "2.27.7", "2.30.7")
PREFIXES = {
    "none": "",
    "torchrun": "[default{rank}]:",
    "Slurm": "{rank:>2}: ",
    "Ray": "\x1b[36m(RayTrainWorker pid=47{rank}, ip=10.0.0.7)\x1b[0m ",
    "timestamp": "2026-01-04T13:58:48.123Z stderr F ",
    "kubectl": "[pod/trainer-worker-{rank}/pytorch] ",
    "mpirun": "[1,{rank}]<stderr>:",
    "pdsh": "node{rank}: ",
    "coloured": "\x1b[1;31m",
    "progress bar": " 37%|###7      | 37/100 [00:12<00:21]\r",
}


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


def signalled_line(rank, launched, finished, signaller=None):
    """Of a rank that only heard of another's timeout."""
    counts = _counts("2.5", launched, finished).replace("last", "Last", 1)
    cause = f" due to a collective timeout from  rank {signaller} " * (signaller is not None)
    return f"{_head('2.9', rank)}{_group('2.9', rank)} Received a dump signal{cause}. {counts}."


def nccl_debug_lines(rank, hosts=2, gpus=4, version="2.27.7", network="IB", gdr=True, rings=None):
    """What one rank prints under NCCL_DEBUG=INFO as it sets up a communicator of all ranks."""
    size, minor, gpu = hosts * gpus, int(version.split(".")[1]), rank % gpus
    head = f"node{rank // gpus}:{4100 + rank}:{5200 + rank} [{gpu}] NCCL INFO "
    yield (
        f"NCCL version {version}+cuda12.4"
        if minor < 23
        else f"{head}NCCL version {version}+cuda12.4"
    )
    if network == "Socket":
        yield f"{head}NET/IB : No device found."
    yield f"{head}Using network {network}"
    comm = f"comm 0x55d{rank:x}0 rank {rank} nranks {size} cudaDev {gpu}"
    comm = f"{'ncclCommInitRankConfig ' * (minor > 20)}{comm} busId 4{gpu}000"
    if minor > 17:
        comm += " commId 0x8f3c21"
        yield f"{head}{f'[Rank {rank}] ' * (minor > 29)}{comm} - Init START"
    if minor > 20:
        place = f"nNodes {hosts} localRanks {gpus} localRank {gpu} MNNVL 0"
        yield f"{head}comm 0x55d{rank:x}0 rank {rank} nRanks {size} {place}"
    rings = rings or [range(size)]
    for channel, ring in enumerate(rings if rank == 0 else ()):
        order = "".join(f" {each:3}" for each in ring)
        yield f"{head}Channel {channel:02}/{len(rings):02} :{order}"

    def end(each):
        return f"{each}[{each % gpus}]" if minor > 17 else f"{each}[4{each % gpus}000]"

    for channel, ring in enumerate(rings):
        at, label = ring.index(rank), f"{head}Channel {channel:02}{'/0' * (minor > 11)} :"
        before, after, net = (
            ring[at - 1],
            ring[(at + 1) % size],
            f"NET/{network}/0{'/GDRDMA' * gdr}",
        )
        if before // gpus != rank // gpus:
            yield f"{label} {end(before)} -> {end(rank)} [receive] via {net}"
        way = "via P2P/IPC/read" if after // gpus == rank // gpus else f"[send] via {net}"
        yield f"{label} {end(rank)} -> {end(after)} {way}"
    yield f"{head}{comm} - Init COMPLETE"
