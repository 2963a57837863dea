"""`commlens replay`, which issues a run's communication again."""

import json
from pathlib import Path
from typing import Annotated

import typer

from commlens.backends import backend_of
from commlens.commands.options import AsJson, AttemptNumber, Backend, Nproc, Paths, range_option
from commlens.errors import InputError
from commlens.workloads.options import ReplayOptions


def replay(
    paths: Paths,
    nproc: Nproc = None,
    backend: Backend = None,
    warmup: Annotated[
        int, typer.Option(metavar="N", min=0, help="Untimed replays, which come first.")
    ] = 1,
    replays: Annotated[int, typer.Option(metavar="N", min=1, help="Timed replays.")] = 1,
    steps: Annotated[range | None, range_option("Only these steps of the run.")] = None,
    keep_gaps: Annotated[
        bool, typer.Option("--keep-gaps", help="Sleep between ops for as long as the job computed.")
    ] = False,
    reuse_tensors: Annotated[
        bool, typer.Option(help="Reuse tensors, or allocate them for each op.")
    ] = True,
    profile: Annotated[range | None, range_option("Profile these replays, from 0.")] = None,
    profile_dir: Annotated[Path, typer.Option(metavar="DIR", help="Where their traces go.")] = Path(
        "commlens-profile"
    ),
    as_json: AsJson = False,
    attempt: AttemptNumber = None,
) -> None:
    """Issue a run's communication again, without its model or data."""
    from commlens.readers.sources import read_tables
    from commlens.views.bench import replay_text
    from commlens.workers import Threads
    from commlens.workloads.launch import launcher_place, run_ranks
    from commlens.workloads.memory import require_host_memory
    from commlens.workloads.plan import make_plan

    if profile and profile[-1] >= replays:
        raise InputError(f"--profile has replay {profile[-1]}, but the last is {replays - 1}")
    place, tables = launcher_place(nproc), read_tables(paths, attempt, workers=Threads())
    try:
        plan = make_plan(tables, backend, steps, reuse=reuse_tensors)
        if (size := place.size if place else nproc or tables.world_size) != tables.world_size:
            raise InputError(f"it has {tables.world_size:,} ranks, and not {size:,}")
        tensor_bytes = 0 if backend_of(plan.backend).on_gpu else plan.scripts[0].tensor_bytes
        require_host_memory(tensor_bytes, place.local_size if place else size)
    except InputError as error:
        raise InputError(f"{paths[0]} can't be replayed: {error}") from error
    options = ReplayOptions(
        warmup, replays, reuse_tensors, keep_gaps, profile or range(0), str(profile_dir.absolute())
    )
    laps = run_ranks(
        "commlens.workloads.replay",
        lambda rank: (plan.scripts[rank], options),
        place,
        size,
        plan.backend,
    )
    if laps:
        result = plan.result(laps, kept_gaps=keep_gaps)
        print(json.dumps(result.to_dict()) if as_json else replay_text(result))
