"""How soon `commlens watch` alerts, how often it is wrong, and what it costs on 1,024 ranks."""

import argparse
import dataclasses
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from commlens.monitor.pace import SlowerSteps
from support import native, simulator
from support.ranks import start_job
from targets import require

WATCH = [sys.executable, "-m", "commlens", "watch"]
LARGE = simulator.Job(pp=4, dp=32, tp=8, microbatches=2, compute_s=0.4, optimizer=True)


def deadlock_s(flushed: bool) -> float:
    """From when the last rank reaches its op, to the line that `watch` prints."""
    with tempfile.TemporaryDirectory() as directory:

        def job(rank: int) -> None:
            import torch.distributed as dist

            other = dist.new_group()
            for _ in range(200):
                time.sleep(0.02)
                dist.barrier()
            Path(directory, ".formed").touch()
            dist.barrier(group=other if rank else None)

        command = [*WATCH, directory, "--stuck-after=600"]
        env = {
            "COMMLENS_DIR": directory,
            "COMMLENS_MIRROR": int(flushed),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        with (
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as watch,
            start_job(job, 4, env) as (ranks, _),
        ):
            next(line for line in watch.stdout if b"deadlock:" in line)
            took_s = time.time() - Path(directory, ".formed").stat().st_mtime
            for process in (watch, *ranks):
                process.kill()
        return took_s


def step_lengths_s(job: simulator.Job) -> np.ndarray:
    return np.diff([ends_s[0] for ends_s in simulator.simulate(job).step_ends_s])


def alarms(lengths_s: np.ndarray) -> list[int]:
    steps, found = SlowerSteps(), {}
    for step, length_s in enumerate(lengths_s.tolist()):
        steps.add(step, length_s)
        found.setdefault(steps.slower, step)
    return [step for slower, step in found.items() if slower]


def healthy_jobs(steps: int) -> list[simulator.Job]:
    kinds = [{}, {"hiccups": 0.02}, {"pp": 2, "tp": 2, "microbatches": 2}, {"lengths": 0.3}]
    return [simulator.Job(steps=steps, seed=seed, **kind) for seed, kind in enumerate(kinds)]


def steps_to_notice(job: simulator.Job) -> float:
    lengths_s = step_lengths_s(job)
    lengths_s[200:] *= 1.1
    return min((step - 199 for step in alarms(lengths_s) if step >= 200), default=np.inf)


def cost_on_large_job(seconds: float, earlier_steps: list[int]) -> list[tuple[float, float]]:
    """The share of a core and the peak MiB, after at least each number of steps."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    truth, costs, step = simulator.simulate(dataclasses.replace(LARGE, marks_steps=False)), [], 0
    with tempfile.TemporaryDirectory() as build, tempfile.TemporaryDirectory() as directory:
        writers, alive = native.Writers(Path(build), "-O2"), native.on_this_host(alive=True)
        ranks = [
            (rank, writers.open(Path(directory), **rank.identity | alive))
            for rank in simulator.ranks_of(truth)
        ]

        def take_step() -> None:
            nonlocal step
            for rank, writer in ranks:
                rank.write(writer, step)
                writer.beat()
            step += 1

        for earlier in earlier_steps:
            while step < earlier:
                take_step()
            metrics = Path(build, "job.prom")
            with psutil.Popen([*WATCH, directory, f"--textfile={metrics}"]) as watch:
                samples, began_s = [], time.monotonic()
                while (now_s := time.monotonic()) < began_s + seconds:
                    take_step()
                    samples.append((now_s, sum(watch.cpu_times()[:2])))
                    time.sleep(max(now_s + truth.step_s - time.monotonic(), 0))
                status = Path(f"/proc/{watch.pid}/status").read_text()
                watch.terminate()
            if 'commlens_slowdowns{kind="rank"} 0' not in metrics.read_text():
                sys.exit("watch did not judge the job")
            (first_s, cpu_s), (last_s, last_cpu_s) = samples[len(samples) // 10], samples[-1]
            peak_mib = int(status.split("VmHWM:")[1].split()[0]) / 1024
            costs.append(((last_cpu_s - cpu_s) / (last_s - first_s), peak_mib))
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=150, help="of each watch of the large job")
    parser.add_argument("--long-steps", type=int, default=2000, help="before the last three")
    options, met = parser.parse_args(), {}

    for flushed, name in enumerate(["as on a local disk", "as on a shared file system"]):
        times_s = [deadlock_s(bool(flushed)) for _ in range(5)]
        print(f"a deadlock of 4 Gloo ranks, {name}: {min(times_s):.1f} to {max(times_s):.1f} s")
        met[f"a deadlock within 5 s, {name}"] = statistics.median(times_s) < 5

    false = sum(len(alarms(step_lengths_s(job))) for job in healthy_jobs(25_001))
    print(f"alarms in 100,000 healthy simulated steps: {false}")
    met["no false alarm"] = false == 0
    for job in healthy_jobs(600):
        spread = statistics.stdev(lengths_s := step_lengths_s(job)) / lengths_s.mean()
        steps = sorted(steps_to_notice(dataclasses.replace(job, seed=seed)) for seed in range(20))
        print(f"10% more, where steps vary by {spread:.0%}: {steps[0]} to {steps[-1]} steps")
        if spread < 0.1:  # beyond that, 20 steps can't tell a tenth from chance
            met[f"20 steps, at a spread of {spread:.1%}"] = steps[-1] <= 20

    costs = cost_on_large_job(options.seconds, [50] * 3 + [options.long_steps] * 3)
    for when, runs in (("early in a job", costs[:3]), ("late in a job", costs[3:])):
        shares, peaks_mib = zip(*runs, strict=True)
        print(
            f"1,024 simulated ranks, {when}: {min(shares):.1%} to {max(shares):.1%} of a core, "
            f"{min(peaks_mib):.0f} to {max(peaks_mib):.0f} MiB"
        )
        met[f"a tenth of a core, {when}"] = statistics.median(shares) < 0.1
        met[f"300 MiB, {when}"] = statistics.median(peaks_mib) < 300
    require(met)


if __name__ == "__main__":
    main()
