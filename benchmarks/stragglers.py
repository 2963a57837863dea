"""How often `report` names the right rank, on simulated jobs. Beside it, the rank most often last.

Fails unless a rank slowed by 10% of a step or more is first in 99% of jobs, and at most 1% of
balanced jobs name anyone.
"""

import argparse
import dataclasses
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import commlens

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.native import Writers
from support.simulator import Job, Slow, Truth, simulate, write


def draw_job(seed: int) -> Job:
    """Every other one has a slow rank."""
    random = np.random.default_rng(seed)
    size = 2 ** int(random.integers(2, 9))
    tp = min(int(random.choice([1, 2, 4, 8])), size)
    pp = min(int(random.choice([1, 1, 2, 4, 8])), size // tp)
    job = Job(
        pp=pp,
        dp=size // tp // pp,
        tp=tp,
        experts=random.random() < 0.3,
        microbatches=1 if pp == 1 else int(random.choice([2, 4, 8])),
        layers=int(random.integers(1, 4)),
        steps=int(random.integers(10, 31)),
        compute_s=random.uniform(0.1, 1),
        jitter=random.uniform(0.005, 0.05),
        hiccups=random.choice([0, 0.002]),
        marks_steps=random.random() < 0.5,
        max_offset_s=random.choice([0, 100]),
        seed=seed,
    )
    job = dataclasses.replace(job, max_drift=50e-6 * bool(job.max_offset_s))
    if seed % 2:
        return job
    step_s = simulate(job).step_s
    delay_s = step_s * float(np.exp(random.uniform(np.log(0.1), 0)))
    rank, spread = int(random.integers(size)), random.random() < 0.5
    while True:  # until the step shows it: a pipeline's bubble can hide a delay
        slowed = dataclasses.replace(job, slow=(Slow(rank, delay_s, spread=spread),))
        if simulate(slowed).step_s >= 1.1 * step_s:
            return slowed
        delay_s *= 1.2


def most_often_last(events: pl.DataFrame, truth: Truth) -> int:
    """The simple rule, which is even given the true clocks."""
    ranks = events["rank"].to_numpy()
    local_s = events["launch_ns"].to_numpy() / 1e9 - 1000
    true_s = (local_s - truth.offsets_s[ranks]) / (1 + truth.drifts[ranks])
    pair = [pl.min_horizontal("rank", "peer"), pl.max_horizontal("rank", "peer")]
    forward = (pl.col("op") == "send") == (pl.col("rank") < pl.col("peer"))
    message = pl.when(pl.col("peer").is_not_null()).then(pl.struct(a=pair[0], b=pair[1], c=forward))
    by_time = events.with_columns(time=true_s, message=message).sort("time")
    last = by_time.group_by("group_id", "seq", "message").agg(pl.col("rank").last())
    return int(last["rank"].mode().min())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=500)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()

    found, simple, false_alarms, step_errors = [], [], [], []
    with tempfile.TemporaryDirectory() as build:
        writers = Writers(Path(build), "-O2")
        for seed in range(options.first_seed, options.first_seed + options.jobs):
            job = draw_job(seed)
            truth = simulate(job)
            with tempfile.TemporaryDirectory() as directory:
                write(truth, writers, Path(directory))
                run = commlens.load(directory)
            stragglers = run.report().stragglers
            named = [straggler.rank for straggler in stragglers]
            if not job.slow:
                false_alarms.append(bool(named))
            else:
                found.append(named[:1] == [job.slow[0].rank])
                simple.append(most_often_last(run.events, truth) == job.slow[0].rank)
                if found[-1] and stragglers[0].expected_step_s:
                    true_s = simulate(dataclasses.replace(job, slow=())).step_s
                    step_errors.append(abs(stragglers[0].expected_step_s / true_s - 1))
            if named[:1] != [slow.rank for slow in job.slow]:
                print(f"named {named} in {job}", file=sys.stderr)

    print(f"{len(found)} slowed jobs: the rank is first in {sum(found)}")
    print(f"  and is the one most often last in {sum(simple)}")
    print(f"{len(false_alarms)} balanced jobs: a rank is named in {sum(false_alarms)}")
    median, high = np.quantile(step_errors, [0.5, 0.95])
    print(f"the step expected without it is off by {median:.1%} at the median, {high:.1%} at p95")
    if np.mean(found) < 0.99 or np.mean(false_alarms) > 0.01:
        sys.exit("a target is missed")


if __name__ == "__main__":
    main()
