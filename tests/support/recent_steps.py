"""Sets `commlens.metrics()` and `Run.steps` beside the report's budget of the same steps."""

import collections

import torch

import commlens
from support import gpu_training, ranks
from support.planned_jobs import Plan, Trainer

STEPS = 6
PLANS = {
    "ddp": Plan(steps=10, data_s=0.01, late_s=0.03),
    "fsdp2": Plan({"dp_shard": 2}, steps=10, microbatches=2, data_s=0.01, bytes_per_s=1e5),
    "pipeline": Plan({"pp": 2}, steps=10, microbatches=2),
}
_ONE_PART = dict.fromkeys(("communication", "waiting", "bubble"), "exposed_communication")


def budgets_of(plan, records, device):
    """Those of `metrics()`, `Run.steps` and the report, for a mean rank; and their error."""

    def program(rank):
        torch.set_num_threads(1)
        Trainer(plan, rank, device).train()
        commlens.events()  # which waits until all that a GPU has finished is on record
        return commlens.metrics(last=STEPS)

    if device == "cpu":
        by_rank = ranks.run_job(program, plan.size, {"COMMLENS_DIR": records})
    else:
        with gpu_training.start_on_gpus(program, records, plan.size) as (_, results):
            by_rank = results()
    report = (run := commlens.load(records)).report(last=STEPS)
    reported = collections.Counter(step_s=report.steps.mean_s)
    for each in report.budget:
        reported[f"{_ONE_PART.get(each.part, each.part)}_s"] += each.time_s
    # A step that the machine held up can count as time between steps, which no rank can know of.
    between_s = reported.pop("between_s", 0)
    times = [key for key in by_rank[0] if key.endswith("_s")]
    own = {key: sum(each[key] for each in by_rank) / plan.size for key in times}
    rows = run.steps.tail(STEPS * plan.size).select(times)
    return (
        own,
        rows.mean().row(0, named=True),
        {key: reported[key] for key in times},
        between_s + 0.03 * own["step_s"],
    )
