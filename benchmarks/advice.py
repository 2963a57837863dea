"""Has a job follow each row of the table of advice, and compares its gain with the promise.

It runs the rows that Gloo can show, or under tests/emulator/with-emulator those that a GPU can.
Fails unless each job gets its row and gains within 15% of the promise, in the median pair.
"""

import statistics

from planned import DEVICE, Runs
from support.advised_jobs import Advised, advised_in, cases
from support.planned_jobs import WARM_UP
from targets import require

MAX_ERROR = 0.15


def measure(runs: Runs, name: str, case: Advised) -> tuple[float, float, float, float, str]:
    """The error, the step, the promise, the gain, and the advice that the twin still gets."""
    steps = range(WARM_UP, case.plan.steps)
    run, step_s = runs.record(name, case.plan)
    twin, twin_s = runs.record(f"{name}-followed", case.twin)
    promised_s = advised_in(run.report(steps=steps), name)[1] or 0
    left = [each.advice_name or each.title for each in twin.report(steps=steps).slowdowns]
    error = (step_s - twin_s) / promised_s - 1 if promised_s else float("inf")
    return error, step_s, promised_s, step_s - twin_s, ", ".join(left)


def main() -> None:
    runs, every, met = Runs(__doc__), cases(DEVICE), {}
    print(f"{'advice':28}{'step':>10}{'promised':>10}{'gained':>10}{'error':>9}  then")
    for name in runs.chosen(list(every)):
        pairs = [measure(runs, name, every[name]) for _ in runs.pairs]
        error, *times_s, left = statistics.median_low(pairs)
        times = "".join(f"{1e3 * each:7.1f} ms" for each in times_s)
        print(f"{name:28}{times} {error:+8.1%}  {left}", flush=True)
        met[name] = abs(error) <= MAX_ERROR
    require(met)


if __name__ == "__main__":
    main()
