"""How often `report` names the cause that was put into a real Gloo job, and with what share.

Each job has one cause, and every other one a smaller second, at random depths and sizes. Fails
unless in 95% of them the first cause is the larger, with a share within 15 points of the truth.
"""

import argparse
import itertools
import os
import random
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import commlens

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.caused_jobs import KINDS, Injection, job
from support.ranks import run_job
from targets import require


def draw(seed: int, kind: str) -> list[Injection]:
    rng = random.Random(seed)
    first = Injection(kind, rng.uniform(0.02, 0.12), rng.randrange(60))
    others = sorted({"loader", "sleep"} - {kind})
    second = Injection(
        rng.choice(others), rng.uniform(0.15, 0.5) * first.seconds, rng.randrange(60)
    )
    return [first, second][: 1 + seed % 2]


def share_error(injections: list[Injection]) -> float | None:
    """None if the first cause is the wrong one."""
    with tempfile.TemporaryDirectory() as directory:
        peer_s, slow_s = run_job(
            partial(job, injections=injections), 2, {"COMMLENS_DIR": directory}
        )
        slowdowns = commlens.load(directory).report().slowdowns
    excess_s = slow_s - peer_s
    [(kind, seconds)] = excess_s.most_common(1)
    cause, function = KINDS[kind]
    found = next((each.causes[0] for each in slowdowns if each.ranks == (1,) and each.causes), None)
    if found is None or found.cause != cause or function not in (None, found.function):
        print(f"{injections}: {[each.message for each in slowdowns]}", file=sys.stderr)
        return None
    return abs(found.share - seconds / excess_s.total())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=6 * len(KINDS))
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

    errors: dict[str, list[float | None]] = {kind: [] for kind in KINDS}
    seeds = range(options.first_seed, options.first_seed + options.jobs)
    for seed, kind in zip(seeds, itertools.cycle(KINDS)):
        errors[kind].append(share_error(draw(seed, kind)))
    errors["all"] = list(itertools.chain(*errors.values()))
    for kind, own in errors.items():
        named = [100 * error for error in own if error is not None]
        off = f"{statistics.median(named or [0]):.0f} points, at most {max(named, default=0):.0f}"
        print(f"{kind:12} first in {len(named)} of {len(own)}; its share is off by {off}")
    right = sum(error <= 15 for error in named)
    require({"95% within 15 points": right >= 0.95 * options.jobs})


if __name__ == "__main__":
    main()
