"""`report` on a Dask cluster on loopback, and what its serial part would allow at 10^9 events.

Workers can be added, but the command and the scheduler are one process each. So their CPU time and
the bytes that pass through them bound a run of any size.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import distributed

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import commlens
from large_runs import RUNS
from support.native import Writers
from support.simulator import simulate, write


def on_cluster(directory: Path, workers: int, scratch: Path) -> None:
    file = scratch / f"scheduler-{workers}.json"
    common = ["--host", "127.0.0.1", "--scheduler-file", file, "--no-dashboard"]
    common += ["--dashboard-address", "127.0.0.1:0"]
    with contextlib.ExitStack() as stack:

        def start(*arguments: object) -> psutil.Popen:
            command = [sys.executable, "-m", "dask", *arguments, *common]
            process = stack.enter_context(psutil.Popen(command, stderr=subprocess.DEVNULL))
            stack.callback(process.kill)
            return process

        scheduler = start("scheduler", "--port", "0")
        for _ in range(workers):
            start("worker", "--nthreads", "1", "--no-nanny", "--local-directory", scratch)
        client = stack.enter_context(distributed.Client(scheduler_file=file, timeout=60))
        client.wait_for_workers(workers, timeout=60)
        client.run(lambda: __import__("commlens.run") and None)

        def counters() -> list[float]:
            cpu_s = time.process_time(), sum(scheduler.cpu_times()[:2])
            return [
                time.perf_counter(),
                *cpu_s,
                psutil.net_io_counters(pernic=True)["lo"].bytes_sent,
            ]

        before = counters()
        with distributed.get_task_stream(client) as stream:
            report = commlens.load(directory, scheduler=client.scheduler.address).report()
        wall_s, own_s, scheduler_s, sent = (b - a for a, b in zip(before, counters(), strict=True))
    spans = (span for task in stream.data for span in task["startstops"])
    work_s = sum(span["stop"] - span["start"] for span in spans if span["action"] == "compute")
    tasks, scale = len(stream.data), 1e9 / report.events
    print(
        f"{workers} workers: {wall_s:.1f} s. {tasks} tasks of {work_s / tasks:.2f} s and "
        f"{sent / tasks / 2**20:.2f} MiB each; the command takes {own_s:.1f} s of CPU, and the "
        f"scheduler {scheduler_s:.1f} s.\n"
        f"  At 10^9 events: {scale * work_s:,.0f} s of work to share, "
        f"{scale * own_s:.0f} s in the command, {scale * scheduler_s:.0f} s in the scheduler, and "
        f"{scale * sent / 2**30:.1f} GiB sent."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, help="records to use, in place of 20 million events")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if not (directory := options.run or scratch / "run").exists():
            job, repeats = RUNS["20M"]
            write(simulate(job), Writers(scratch, "-O2"), directory, repeats, limit_bytes=2**30)
        began_s = time.perf_counter()
        commlens.load(directory, lazy=True).report()
        print(f"threads: {time.perf_counter() - began_s:.1f} s")
        for workers in (1, 2):
            on_cluster(directory, workers, scratch)


if __name__ == "__main__":
    main()
