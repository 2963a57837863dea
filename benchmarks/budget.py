"""Compares budgets with what their jobs planted, and what-ifs with the jobs run again.

It runs on Gloo, or under tests/emulator/with-emulator on the emulated GPU. Fails unless, in the
median run, a budget adds up to within 1% of the step by the job's own clock, each planted part is
found to within 5% or 2 ms, and each what-if is within 10% of the changed job's step.
"""

import statistics

from planned import DEVICE, Runs
from support.planned_jobs import WARM_UP, Plan
from support.planted_budgets import found_in, plans, planted_in, what_ifs
from targets import require


def budget(runs: Runs, name: str, plan: Plan) -> dict[str, bool]:
    errors, found = [], []
    for _ in runs.pairs:
        run, step_s = runs.record(name, plan)
        report = run.report(steps=range(WARM_UP, plan.steps))
        errors.append(sum(each.time_s for each in report.budget) / step_s - 1)
        found.append(found_in(report))
    met = {f"{name} adds up": abs(statistics.median(errors)) <= 0.01}
    texts = [f"sum {statistics.median(errors):+.2%}"]
    for part, planted_s in planted_in(plan).items():
        found_s = statistics.median(each[part] for each in found)
        met[f"{name} {part}"] = abs(found_s - planted_s) <= max(0.05 * planted_s, 0.002)
        texts += [f"{part} {1e3 * found_s:.1f} of {1e3 * planted_s:.1f}"] * (
            found_s + planted_s > 0
        )
    print(f"{name:16}{', '.join(texts)}", flush=True)
    return met


def what_if(runs: Runs, name: str, plan: Plan, changes: list[str], changed: Plan) -> bool:
    pairs = []
    for _ in runs.pairs:
        run, step_s = runs.record(f"what-if-{name}", plan)
        true_s = runs.record(f"what-if-{name}-changed", changed)[1]
        said_s = run.report(steps=range(WARM_UP, plan.steps), what_if=changes).what_if.step_s
        pairs.append((said_s / true_s - 1, step_s, said_s, true_s))
    error, step_s, said_s, true_s = statistics.median_low(pairs)
    print(
        f"{name:16}{' '.join(changes):26}{1e3 * step_s:6.0f} ms would be {1e3 * said_s:4.0f}, "
        f"and is {1e3 * true_s:4.0f} {error:+7.1%}",
        flush=True,
    )
    return abs(error) <= 0.1


def main() -> None:
    runs, met = Runs(__doc__), {}
    for name in runs.chosen(list(planted := plans(DEVICE))):
        met |= budget(runs, name, planted[name])
    for name in runs.chosen(list(asked := what_ifs(DEVICE))):
        met[f"what-if {name}"] = what_if(runs, name, *asked[name])
    require(met)


if __name__ == "__main__":
    main()
