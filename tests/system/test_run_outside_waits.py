"""What `commlens run --on-hang` prints of a rank that waits for its child."""

import re
import sys

from support import cli

JOB = """
    import multiprocessing, os, threading, torch, torch.distributed as dist

    def tokenize(lock):
        lock.acquire()

    def main(rank):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        dist.barrier()
        if rank == 0:
            (lock := threading.Lock()).acquire()
            child = multiprocessing.get_context("fork").Process(target=tokenize, args=(lock,))
            child.start()
            child.join()
        dist.barrier()

    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""


def test_the_child_is_shown_before_the_job_is_ended(hook_built, tmp_path):
    script = cli.write_script(tmp_path / "train.py", JOB)
    options = "--on-hang=kill", "--grace=1", "--stuck-after=3"
    done = cli.commlens_cli("run", *options, sys.executable, script, cwd=tmp_path, status=None)
    assert done.returncode != 0
    shown = r"rank 0 waits for its child process (\d+)\n +process \1, .* in\n +train.py:5 tokenize"
    assert re.search(shown, done.stderr) and "nothing can release that lock" in done.stderr, (
        done.stderr
    )
