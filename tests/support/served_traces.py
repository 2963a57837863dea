"""Makes up the traces of an inference engine on several GPUs, in the form that SGLang's have.

The host runs ahead of its GPU, prefill launches each kernel, and decode replays a graph. Each
kernel starts early behind an all-reduce, as it does with programmatic dependent launch.
"""

import itertools
import random

from support.traces import row, save, trace

RANKS, LAYERS, EARLY_US = 4, 6, 40
# By kind: a layer's compute and all-reduce in microseconds, and the kernel of the latter.
PASSES = {
    "prefill": (6000, 2000, "void (anonymous namespace)::all_reduce_two_shot_kernel<bf16, 4u>(x)"),
    "decode": (300, 200, "void (anonymous namespace)::all_reduce_one_shot_push_kernel<bf16>(x)"),
}
SGLANG = {"prefill": "step[EXTEND bs=2 toks=4096]", "decode": "step[DECODE bs=16]"}
VLLM = {
    "prefill": "execute_context_2(4096)_generation_0(0)",
    "decode": "execute_16_context_0(sq0sk0sqsq0sqsk0)_generation_16(sq16sk9sqsq16sqsk9)",
}


def rows_by_rank(plan, marks=SGLANG, slow_rank=None, from_us=0):
    """`plan` has the kinds of the passes, and numbers for the microseconds without a request."""
    rows, noise, ids = [[] for _ in range(RANKS)], random.Random(0), itertools.count(from_us + 1)
    now_us = host_us = from_us + 100

    def launch(rank, name, at_us, correlation):
        rows[rank].append(row(name, "cuda_runtime", at_us, 1, correlation=correlation))

    def run(rank, name, start_us, end_us, correlation, stream):
        args = {"correlation": correlation, "stream": stream, "device": rank}
        rows[rank].append(row(name, "kernel", start_us, end_us - start_us, stream, 0, **args))

    for kind in plan:
        if not isinstance(kind, str):
            now_us = host_us = now_us + kind
            continue
        compute_us, transfer_us, name = PASSES[kind]
        graph, began_us = kind == "decode" and next(ids), now_us
        for rank in range(RANKS):
            rows[rank].append(row(marks[kind], "user_annotation", host_us - 90, 80))
            if graph:
                launch(rank, "cudaGraphLaunch", host_us - 80, graph)
        for layer in range(LAYERS):
            slowness = [1 + (rank == slow_rank) / 2 + noise.random() / 200 for rank in range(RANKS)]
            ready_us = [now_us + compute_us * each for each in slowness]
            end_us, own = max(ready_us) + transfer_us, (graph or next(ids), graph or next(ids))
            for rank in range(RANKS):
                stream = 20 + rank * (layer // 3) if graph else 7
                early_us = EARLY_US * (layer % 3 > 0)
                run(rank, "gemm", now_us - early_us, ready_us[rank], own[0], stream)
                run(rank, name, ready_us[rank], end_us, own[1], stream)
                for index, each in enumerate(() if graph else own):
                    launch(rank, "cudaLaunchKernelExC", host_us - 80 + 4 * layer + 2 * index, each)
            now_us = end_us
        host_us = began_us + 200  # the next pass is launched while this one runs
    return rows


def write(directory, by_rank, stage=""):
    for rank, rows in enumerate(by_rank):
        path = directory / f"17.5-TP-{rank}{stage}.trace.json.gz"
        save(path, trace(rows, rank, RANKS, pid=100 + rank))
    return directory
