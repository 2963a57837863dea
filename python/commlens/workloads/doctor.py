"""Runs a small job with known faults on each backend, and sees whether commlens tells the truth."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from commlens.analysis.pipeline import Pipeline
from commlens.backends import BACKENDS, backend_of
from commlens.errors import InputError
from commlens.readers.sources import read_tables
from commlens.tables.checkup import SCHEMA, Checkup, Machine, Trial
from commlens.wording import ranks_text, time_text
from commlens.workloads.options import PROBE_DELAY_S, PROBE_LIMIT_S, PROBE_STEPS

_TIME_SHARE = 0.05  # by which two timings of an op may differ, as one includes Python's call
_DELAY_SHARE = 0.3  # likewise a delay and its cost, on a machine that may be busy
# The probe's steps take under 0.1 s, so a second is a hang. The limit allows for a busy machine.
_STUCK_AFTER_S, _STUCK_LIMIT_S = 1.0, 20
_LOG_CHARACTERS = 4000  # enough for the traceback at the end of the ranks' output

_Outcome = tuple[bool, str]


def examine(backends: Sequence[str] | None, tell: Callable[[Trial], None]) -> Checkup:
    """Runs all checks, and calls `tell` as each ends. A backend that is named must be there."""
    machine = _describe_machine()
    trials = []
    for trial in _trials(machine, backends):
        trials.append(trial)
        tell(trial)
    statuses = {trial.status for trial in trials}
    return Checkup(SCHEMA, "failed" not in statuses, machine, tuple(trials))


def _describe_machine() -> Machine:
    """In a process of its own, which a broken torch may crash."""
    command = [sys.executable, "-m", "commlens.workloads.machine"]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        error = f"importing torch and the hook ended Python with status {done.returncode}"
        return Machine("", sys.version.split()[0], sys.platform, error=error)
    return msgspec.json.decode(done.stdout.rpartition(b"\n")[2], type=Machine)


def _trials(machine: Machine, named: Sequence[str] | None) -> Iterator[Trial]:
    if machine.error:
        yield Trial(None, "build", "failed", machine.error)
        return
    if "COMMLENS_DISABLE" in machine.environment:
        yield Trial(None, "settings", "skipped", "COMMLENS_DISABLE is set, and is ignored here")
    yield Trial(None, "build", "passed", "the hook is compiled for this torch, and loads")
    for backend in named or [each.name for each in BACKENDS]:
        if lack := _lack(machine, backend):
            yield Trial(backend, "all", "failed" if named else "skipped", lack)
            continue
        yield from _try_backend(backend, backend, {})
        if backend_of(backend).has_profiler_plugin:
            yield from _try_backend(f"{backend} with the plugin", backend, {"NCCL_PLUGIN": "1"})


def _lack(machine: Machine, backend: str) -> str | None:
    traits = backend_of(backend)
    if traits.on_gpu and traits.name in machine.backends:
        if machine.rocm:
            return "commlens times nothing on ROCm"
        return None if machine.gpus else "torch sees no GPU"
    if backend not in machine.backends:
        return "this torch was built without it"
    if traits.launcher and not shutil.which(traits.launcher):
        return f"{traits.launcher} is not on PATH"
    return None


def _try_backend(name: str, backend: str, settings: dict[str, str]) -> Iterator[Trial]:
    with (
        tempfile.TemporaryDirectory(prefix="commlens-doctor-") as place,
        _two_ranks(backend, directory := Path(place), settings) as ranks,
    ):

        def trial(what: str, passed: bool, detail: str) -> Trial:
            log = (directory / "log").read_text(errors="replace")[-_LOG_CHARACTERS:]
            return Trial(
                name, what, "passed" if passed else "failed", detail, None if passed else log
            )

        if (results := _await_results(directory, ranks)) is None:
            lines = (directory / "log").read_text(errors="replace").strip().splitlines()
            yield trial("ops", False, f"the job did not finish: {(lines or ['it hung'])[-1]}")
            return
        yield trial("ops", *_judge_ops(results, by_kernel=bool(settings)))
        yield trial("times", *_judge_times(results[0]))
        rows = results[0]["rows"]
        yield trial("profiler", bool(rows), f"torch.profiler shows {', '.join(rows) or 'no row'}")
        for what, judge in (("late rank", _judge_late), ("stuck rank", _judge_stuck)):
            try:
                yield trial(what, *judge(directory / "records"))
            except InputError as error:
                yield trial(what, False, str(error))


@contextlib.contextmanager
def _two_ranks(
    backend: str, directory: Path, settings: dict[str, str]
) -> Iterator[list["subprocess.Popen[bytes]"]]:
    settings = {"DISABLE": "0", "PROFILER_ROWS": "1", "NCCL_PLUGIN": "0"} | settings
    settings |= {"DIR": str(directory / "records"), "DEVICE_TIMING": "always"}
    env = os.environ | {f"COMMLENS_{name}": value for name, value in settings.items()}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "commlens.workloads.probe", backend, str(directory)]
    places = [{"RANK": str(rank), "WORLD_SIZE": "2"} for rank in range(2)]
    if launcher := backend_of(backend).launcher:
        command, places = [launcher, "-n", "2", *command], [{"RANK": ""}]
    ranks = []
    with (directory / "log").open("wb") as log:
        try:
            for place in places:
                streams: dict[str, Any] = {
                    "stdin": subprocess.DEVNULL,
                    "stdout": log,
                    "stderr": log,
                }
                ranks.append(subprocess.Popen(command, env=env | place, **streams))
            yield ranks
        finally:
            for rank in ranks:
                rank.terminate()
            for rank in ranks:
                rank.wait()


def _await_results(directory: Path, ranks: list["subprocess.Popen[bytes]"]) -> list[Any] | None:
    paths, until_s = [directory / f"{rank}.json" for rank in range(2)], time.monotonic()
    until_s += PROBE_LIMIT_S
    while not all(path.exists() for path in paths):
        if time.monotonic() > until_s or any(rank.poll() is not None for rank in ranks):
            return None
        time.sleep(0.1)
    return [json.loads(path.read_text()) for path in paths]


def _judge_ops(results: list[Any], *, by_kernel: bool) -> _Outcome:
    for rank, result in enumerate(results):
        if not result["right"]:
            return False, f"an op gave a wrong result on rank {rank}"
        if result["recorded"] != result["ops"]:
            seen = ", ".join(result["recorded"]) or "none"
            return False, f"rank {rank} ran {', '.join(result['ops'])}; these were timed: {seen}"
    timings = results[0]["timings"]
    if by_kernel and "kernel" not in timings:
        return False, "NCCL gave no kernel times; it must be 2.28 or newer, with no other plugin"
    count = len(results[0]["ops"])
    return True, f"{count} ops came out right, and were recorded ({', '.join(timings)})"


def _judge_times(result: Any) -> _Outcome:
    ours_s, theirs_s = result["ours_s"], result["theirs_s"]
    return (
        abs(ours_s - theirs_s) <= _TIME_SHARE * theirs_s,
        f"an op took {time_text(ours_s)} by commlens, and {time_text(theirs_s)} without it",
    )


def _judge_late(records: Path) -> _Outcome:
    analysis = Pipeline(read_tables([records], None))
    verdict = analysis.of_steps(range(2, PROBE_STEPS + 1), None).sum_up().verdict
    truth = f"rank 1 was {time_text(PROBE_DELAY_S)} late"
    if not verdict.slowdowns:
        return False, f"{truth}, and the report finds nothing: {verdict.doubt or 'no reason'}"
    found = verdict.slowdowns[0]
    named = ranks_text(found.ranks) if found.ranks else found.kind
    return (
        found.ranks == (1,) and abs(found.cost_s / PROBE_DELAY_S - 1) <= _DELAY_SHARE,
        f"{truth}; the report names {named}, with {time_text(found.cost_s)}",
    )


def _judge_stuck(records: Path) -> _Outcome:
    until_s = time.monotonic() + _STUCK_LIMIT_S
    while not (findings := Pipeline(read_tables([records], None)).check(_STUCK_AFTER_S).findings):
        if time.monotonic() > until_s:
            return False, "rank 1 was stuck, and check finds nothing"
        time.sleep(_STUCK_AFTER_S / 2)
    found = findings[0]
    frames = [frame for each in found.stacks or () for frame in each.frames]
    placed = any(frame.endswith(" get_stuck") for frame in frames)
    where = "and where it is" if placed else "but has no sample of its stack"
    return found.ranks == (1,), f"rank 1 was stuck; check names {ranks_text(found.ranks)}, {where}"
