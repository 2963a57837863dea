"""A rank with very many events is read in parts, with the same result as in one."""

import numpy as np
import pytest

from commlens.analysis.pipeline import Pipeline
from commlens.analysis.steps import lead
from commlens.readers.sources import read_tables
from commlens.workers import InTurn

STEP_NS, STEPS, SKIPPED, EVALUATED = 10**8, 400, (57, 201, 388), (120, 333)


def write(writers, directory, source):
    """Each step has three ops. A few steps skip their optimizer, and a few follow an evaluation."""
    with writers.open(directory) as writer:
        now_ns = rounds = 0
        for step in range(STEPS):
            sites = ["eval.py:1"] * 2 * (step in EVALUATED) + [f"train.py:{n}" for n in (1, 2, 3)]
            for site in sites:
                now_ns += STEP_NS // 3
                op = "barrier" if site.startswith("eval") else "all_reduce"
                size_bytes = 1000 * int(site[-1])
                writer.run(op, site=site, launch_ns=now_ns, size_bytes=size_bytes, step=step)
            if source == "marked":
                writer.step(step + 1, now_ns + 10_000)
            elif source == "optimizer" and step not in SKIPPED:
                writer.optimizer_step(rounds := rounds + 1, now_ns + 10_000)


@pytest.mark.parametrize("source", ["marked", "optimizer", "inferred"])
@pytest.mark.parametrize("part_events", [150, 301])
def test_its_steps_are_found_in_parts(writers, tmp_path, monkeypatch, source, part_events):
    write(writers, tmp_path, source)
    tables, sizes = read_tables([tmp_path], workers=InTurn()), []

    class Counting(InTurn):
        def map(self, function, shared, excerpts):
            sizes.extend(len(excerpt().columns["call"].values) for excerpt in excerpts)
            return super().map(function, shared, excerpts)

    whole = Pipeline(tables).steps
    monkeypatch.setattr(lead, "_PART_EVENTS", part_events)
    parts = Pipeline(tables, Counting()).steps
    assert max(sizes) < 1.1 * part_events
    assert (whole.source, whole.count) == (source, STEPS)
    assert whole.steps[whole.between_s > 0].tolist() == list(EVALUATED)
    for name in ("count", "sure", "warmup", "closing_line", "lengths_s", "between_s", "main_call"):
        assert np.array_equal(getattr(parts, name), getattr(whole, name)), name
