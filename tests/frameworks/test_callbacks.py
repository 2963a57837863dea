"""The callbacks in real Trainer and Lightning runs, by what TensorBoard's files hold after them."""

import sys

import pytest
from jobs.workload import FORWARD_S, LOAD_S, MICROBATCHES, SLOW_RANK
from test_frameworks import ENVIRONMENT, JOBS, torchrun

from support import cli

pytestmark = [pytest.mark.frameworks, pytest.mark.usefixtures("hook_built")]

TRAINER = torchrun(2, "charted_job.py", "trainer")
LIGHTNING = [sys.executable, JOBS / "charted_job.py", "lightning"]
PARTS = ("data", "forward", "backward", "optimizer", "other", "exposed_communication", "idle")


def charts_in(directory):
    """By tag, the value at each step."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    [path] = directory.rglob("events.out.tfevents.*")
    events = EventAccumulator(str(path)).Reload()
    charts = {}
    for tag in events.Tags()["scalars"]:
        points = events.Scalars(tag)
        charts[tag.removeprefix("train/")] = {each.step: each.value for each in points}
        assert "commlens" not in tag or len({p.step for p in points}) == len(points)
    return charts


def check_own_figures(charts):
    assert list(charts["commlens/step_s"]) == list(charts["loss"])
    for step, step_s in charts["commlens/step_s"].items():
        parts_s = {part: charts[f"commlens/{part}_s"][step] for part in PARTS}
        assert sum(parts_s.values()) == pytest.approx(step_s, rel=1e-5)
        assert parts_s["forward"] >= MICROBATCHES * FORWARD_S
    # Rank 0 logs, and it waits for the other rank's batches, not for its own.
    waits_s, loads_s = (charts[f"commlens/{x}_s"] for x in ("exposed_communication", "data"))
    assert max(waits_s.values()) > MICROBATCHES * LOAD_S / 2 > min(loads_s.values())


@pytest.mark.parametrize("command", [TRAINER, LIGHTNING], ids=["trainer", "lightning"])
def test_under_run_the_charts_have_the_ranks_budget_and_the_jobs_verdict(tmp_path, command):
    cli.commlens_cli("run", "--", *command, env=ENVIRONMENT, cwd=tmp_path)
    charts = charts_in(tmp_path / "logs")
    check_own_figures(charts)
    step, rank = max(charts["commlens/job/straggler_rank"].items())
    job = {
        name: charts[f"commlens/job/{name}_s"][step] for name in ("step", "best_step", "waiting")
    }
    assert rank == SLOW_RANK
    assert job["step"] - job["best_step"] > MICROBATCHES * LOAD_S / 2 and job["waiting"] > 0


def test_the_callback_alone_is_enough_and_claims_nothing_of_other_ranks(tmp_path):
    cli.run(*TRAINER, env=ENVIRONMENT, cwd=tmp_path)
    charts = charts_in(tmp_path / "logs")
    check_own_figures(charts)
    assert not [tag for tag in charts if "/job/" in tag or "waiting" in tag]


def test_lightning_under_its_other_name_and_without_a_process_group(tmp_path):
    source = """
        import sys
        from commlens.integrations import LightningCallback
        import pytorch_lightning as pl
        from pytorch_lightning.demos.boring_classes import BoringModel
        trainer = pl.Trainer(accelerator="cpu", max_steps=6, callbacks=[LightningCallback()])
        trainer.fit(BoringModel())
        assert "commlens.integrations.trainer" not in sys.modules
    """
    assert "had no step to log" in cli.python(source, env=ENVIRONMENT, cwd=tmp_path).stderr
