"""Makes up torch.profiler traces and Flight Recorder dumps, above all of jobs on GPUs."""

import gzip
import json

BASE_NS = 1_700_000_000 * 10**9
STEP_US = 100_000


def row(name, cat, ts, dur, tid=1, pid=1, **args):
    return {
        "ph": "X",
        "cat": cat,
        "name": name,
        "pid": pid,
        "tid": tid,
        "ts": ts,
        "dur": dur,
        "args": args,
    }


def metadata(collective, given, taken, ranks="[0, 1]", size=2, name="0", **more):
    return {
        "Collective name": collective,
        "dtype": "Float",
        "In msg nelems": given,
        "Out msg nelems": taken,
        "In split size": "[]",
        "Out split size": "[]",
        "Group size": size,
        "Process Group Name": name,
        "Process Group Description": "default_pg" if name == "0" else "undefined",
        "Process Group Ranks": ranks,
    } | more


def launch(ts, kernel, start, dur, correlation, **args):
    return [
        row("cudaLaunchKernelExC", "cuda_runtime", ts, 2, correlation=correlation),
        row(kernel, "kernel", start, dur, tid=7, pid=0, correlation=correlation, device=0, **args),
    ]


def training_rows(rank, steps, *, old=False, slow_rank=1, fillers=0, size=2):
    """Each step computes for 50 ms, or 80 on the slow rank, and then all-reduces 4 MB in 10 ms."""
    described = metadata("allreduce", 10**6, 10**6, str(list(range(size))), size)
    kernel = "ncclKernel_AllReduce" if old else "ncclDevKernel_AllReduce_Sum_f32"
    for step in steps:
        began, work = step * STEP_US, 80_000 if rank == slow_rank else 50_000
        number = step * (fillers + 2)
        yield row(f"ProfilerStep#{step}", "user_annotation", began, STEP_US - 1)
        yield from launch(began + 5, "gemm", began + 10, work, number)
        for filler in range(fillers):
            at = began + 20 + filler * 40_000 / fillers
            shapes = {"Input Dims": [[4096, 1024], [1024, 1024]], "Input type": ["float", "float"]}
            yield row("aten::mm", "cpu_op", at, 8, **shapes, **{"External id": number + filler})
            yield from launch(
                at + 1, f"sgemm_{filler % 9}", at + 30, 5, number + 2 + filler, stream=3
            )
        at = began + 45_000
        yield row("c10d::allreduce_", "cpu_op", at, 100)
        yield row("record_param_comms", "cpu_op", at + 10, 80, **({} if old else described))
        shapes = {"Input Dims": [[10**6]], "Input type": ["float"]} if old else {}
        yield row("nccl:all_reduce", "user_annotation", at + 20, 60, **shapes)
        start, dur = began + work + 10, 90_000 - work
        yield from launch(
            at + 30,
            f"{kernel}_RING_LL(x)",
            start,
            dur,
            number + 1,
            stream=7,
            **({} if old else described),
        )
        yield row("nccl:all_reduce", "gpu_user_annotation", start, dur, tid=7, pid=0)


def gloo_rows(rank, steps, slow_rank=1):
    """As `training_rows`, on the host. Gloo's own row is on its worker's thread."""
    call = {"Input Dims": [[[1000, 250]], [], []], "Input type": ["TensorList", "", "Scalar"]}
    call["Concrete Inputs"] = ["", "False", "-1"]
    for step in steps:
        began, work = step * STEP_US, 80_000 if rank == slow_rank else 50_000
        yield row(f"ProfilerStep#{step}", "user_annotation", began, STEP_US - 1)
        yield row("c10d::allreduce_", "cpu_op", began + work, 50, **call)
        shapes = {"Input Dims": [[1000, 250]], "Input type": ["float"]}
        at = began + work + 100
        yield row("gloo:all_reduce", "user_annotation", at, began + 90_000 - at, tid=2, **shapes)


def trace(rows, rank=0, size=2, base_ns=BASE_NS, pid=1, groups=()):
    """The rows' times are from BASE_NS, whatever base the trace is written with."""
    shift_us = (BASE_NS - base_ns) // 1000
    rows = [each | {"ts": each["ts"] + shift_us, "pid": each["pid"] and pid} for each in rows]
    info = {"backend": "nccl", "rank": rank, "world_size": size, "pg_config": list(groups)}
    return {
        "schemaVersion": 1,
        "distributedInfo": info,
        "traceEvents": rows,
        "baseTimeNanoseconds": base_ns,
    }


def save(path, document, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = json.dumps(document, **options).encode()
    path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)
    return path


def entry(number, name, seq, group="0", state="scheduled", p2p_seq=0, **more):
    return {
        "record_id": number,
        "pg_id": int(group),
        "process_group": (group, "default_pg" if group == "0" else f"mesh_{group}"),
        "collective_seq_id": seq,
        "p2p_seq_id": p2p_seq,
        "profiling_name": f"nccl:{name}",
        "time_created_ns": BASE_NS + number,
        "input_sizes": [[4]],
        "output_sizes": [[4]],
        "input_dtypes": ["Float"],
        "state": state,
        "retired": state == "completed",
    } | more


def dump(entries, counts=None, size=3):
    """`counts` has each group's last ops, launched and finished."""
    config = {name: {"name": name, "desc": "", "ranks": str(list(range(size)))} for name in "01"}
    status = {
        name: {"last_enqueued_collective": launched, "last_completed_collective": finished}
        for name, (launched, finished) in (counts or {}).items()
    }
    return {"version": "2.9", "pg_config": config, "pg_status": status, "entries": entries}
