"""Draws simulated jobs with faults of every kind, and says whom `check` must blame."""

import random
import tempfile
from pathlib import Path

import commlens
from support import fault_simulator as simulator

ENDINGS = ("running", "killed", "timed out")
KINDS = (*simulator.FAULTS, *simulator.DESYNCS, *simulator.SET_UP_FAULTS)


def check(writers, outcome, read_s, **options):
    with tempfile.TemporaryDirectory() as directory:
        simulator.write(outcome, writers, Path(directory), read_s, **options)
        return commlens.load(directory).check()


def check_faulty(writers, shape, faults, ending, seed, faulty_step=2, experts=0, **options):
    outcome = simulator.simulate(*shape, faults, seed, faulty_step=faulty_step, experts=experts)
    if ending == "timed out":
        simulator.time_out(outcome, 60)
    if ending != "running":
        simulator.end_like_a_launcher(outcome, 30 if ending == "killed" else 1, seed=seed)
    read_s = outcome.last_s + 15
    return check(writers, outcome, lambda _: read_s, **options)


def check_drawn(writers, kind, seed):
    """The findings of a job with a fault of that kind, or None for none; and who is at fault."""
    chance = random.Random(seed)
    shape = pp, dp, tp = chance.randint(1, 3), chance.randint(1, 4), chance.randint(3, 6)
    rank, ending = chance.randrange(pp * dp * tp), chance.choice(ENDINGS)
    if kind in simulator.SET_UP_FAULTS:
        with tempfile.TemporaryDirectory() as directory:
            ranks = simulator.write_set_up(
                writers, Path(directory), pp * dp * tp, kind, rank, ending
            )
            return commlens.load(directory).check().findings, ranks

    group = set(range(rank - rank % tp, rank - rank % tp + tp))
    ranks = group - {rank} if kind and kind.endswith("_on_most") else {rank} if kind else set()
    faults = dict.fromkeys(ranks, kind and kind.removesuffix("_on_most"))
    experts = chance.randint(2, 5) if kind in (None, "expert", "expert_on_most", "extra") else 0
    options = {"faulty_step": chance.randint(3, 9), "max_offset_s": chance.choice([0, 100])}
    found = check_faulty(writers, shape, faults, ending, seed, experts=experts, **options)
    return found.findings, group if kind == "threads" else ranks
