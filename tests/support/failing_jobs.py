"""Jobs on the emulated GPU with one known fault each, whose logs and dumps torch itself writes.

tests/fixtures/failures holds one run of each, on both NCCL backends. To record them again:

    PYTHONPATH=tests tests/emulator/with-emulator python -m support.failing_jobs FOLDER
"""

import datetime
import os
import pickle
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from pathlib import Path

import torch
import torch._C._distributed_c10d as c10d
import torch.distributed as dist

from support import cli, emulator
from support.drawn_logs import CULPRITS, RECORDED, SIZE

TIMEOUT_S = 10  # of an op; the set-up gets far longer, so that a busy machine adds no fault
FAULTY_STEP = 3
FOR_EVER_S = 600  # the launcher ends the rank long before


def pass_along(rank):
    ops = [dist.P2POp(dist.isend, emulator.ones(8), rank + 1)] if rank + 1 < SIZE else []
    ops += [dist.P2POp(dist.irecv, emulator.ones(8), rank - 1)] if rank else []
    for work in dist.batch_isend_irecv(ops):
        work.wait()


def train_step(rank, pair, layout, is_faulty):
    fault = layout if is_faulty and rank == CULPRITS[layout] else None
    if fault in ("absent", "absent_last", "subgroup", "pipeline"):
        time.sleep(FOR_EVER_S)
    elif fault == "raised":
        raise ValueError("the batch has no labels")
    elif fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault in ("gpu", "timed_gpu"):
        emulator.Kernel()
    elif fault == "link":
        emulator.set_link(0)
    if layout == "subgroup":
        dist.all_reduce(emulator.ones(16), group=pair)
        torch.cuda.synchronize()
    elif layout == "cut":  # the link from rank 1 to 2 is dead, so only ranks 0 and 1 get the data
        emulator.set_kernels(FOR_EVER_S * 1000 * emulator.MS if is_faulty and rank > 1 else -1)
        dist.broadcast(emulator.ones(32), 0)
        torch.cuda.synchronize()
    elif layout == "pipeline":
        pass_along(rank)
        torch.cuda.synchronize()
    if fault == "behind":  # its part is sent, and its own kernel never ends
        emulator.set_kernels(FOR_EVER_S * 1000 * emulator.MS)
    if fault != "skipped":
        dist.all_reduce(emulator.ones(96 if fault == "size" else 64))
    dist.all_gather_single(emulator.ones(2 * SIZE), emulator.ones(2))
    torch.cuda.synchronize()


def dump_on_request(rank):
    """nccl2 has no Flight Recorder of its own, so its users attach one and dump it themselves."""
    path = Path(f"{os.environ['TORCH_FR_DUMP_TEMP_FILE']}{rank}")
    path.write_bytes(c10d._dump_fr_trace())


def train(backend, fault):
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group(backend, device_id=torch.device("cuda", rank))
    pairs = [dist.new_group([low, low + 1], group_desc="mesh_tp") for low in range(0, SIZE, 2)]
    groups = (dist.group.WORLD, pairs[rank // 2])
    hooks = [c10d.FlightRecorderHook.attach(group) for group in groups if backend == "nccl2"]
    for step in range(FAULTY_STEP + 1):
        if step == FAULTY_STEP:
            for group in groups:
                group.set_timeout(datetime.timedelta(seconds=TIMEOUT_S))
            if hooks:
                threading.Timer(TIMEOUT_S / 10, dump_on_request, [rank]).start()
        train_step(rank, pairs[rank // 2], fault, step == FAULTY_STEP)
    time.sleep(FOR_EVER_S)  # an abort releases the host, which in a longer job would not exit


def without_local_paths(value):
    if isinstance(value, dict):
        return {key: without_local_paths(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(without_local_paths, value))
    if isinstance(value, str):
        for path, name in (
            (sysconfig.get_path("purelib"), "/venv/lib/site-packages"),
            (
                sysconfig.get_path("stdlib"),
                sysconfig.get_path("stdlib", vars={"installed_base": ""}),
            ),
            (sys.prefix, "/venv"),
            (str(cli.ROOT), "/job"),
        ):
            value = value.replace(path, name)
        return sys.intern(value)
    return value


def record(backend, fault, folder):
    """Leaves `job.log` in the folder, and the dumps of the ranks that wrote one."""
    folder.mkdir(parents=True)
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(cli.ROOT / "tests"), os.environ.get("PYTHONPATH", "")]),
        "TORCH_FR_BUFFER_SIZE": "12",
        "TORCH_FR_DUMP_TEMP_FILE": str(folder / "dump_"),
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "2500",
        "TORCH_NCCL_ENABLE_TIMING": str(int(fault == "timed_gpu")),
    }
    command = [*cli.TORCHRUN, f"--nproc-per-node={SIZE}", "-m", __spec__.name, backend, fault]
    done = subprocess.run(
        command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
    )
    (folder / "job.log").write_text(without_local_paths(done.stdout))
    for dump in folder.glob("dump_*"):
        dump.write_bytes(pickle.dumps(without_local_paths(pickle.loads(dump.read_bytes())), 2))


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(*sys.argv[1:])
    else:
        for name in sys.argv[2:] or RECORDED:
            record(*name.split("-"), Path(sys.argv[1], name))
