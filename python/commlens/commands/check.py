"""`commlens check`, which diagnoses a job that hung or failed."""

import json
from typing import Annotated

import typer

from commlens.commands.loading import load
from commlens.commands.options import AsJson, AttemptNumber, Paths, Scheduler, StuckAfter, WorldName
from commlens.errors import InputError
from commlens.wording import split_host


def check(
    paths: Paths,
    stuck_after: StuckAfter = 10,
    as_json: AsJson = False,
    attempt: AttemptNumber = None,
    world: WorldName = None,
    newest: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Compare only about this many events, the newest."),
    ] = None,
    stacks: Annotated[
        bool, typer.Option("--stacks", help="Show every rank's Python stack.")
    ] = False,
    hosts: Annotated[
        bool,
        typer.Option("--hosts", help="Print only the hosts that failed, for `sbatch --exclude`."),
    ] = False,
    scheduler: Scheduler = None,
) -> None:
    """Diagnose a hang, NCCL timeout, desync or crash. Exits with 1 if there is a finding."""
    if hosts and (as_json or stacks):
        raise InputError("--hosts prints the hosts alone, so leave out --json and --stacks")
    run = load(*paths, attempt=attempt, scheduler=scheduler, newest=newest, world=world)
    from commlens.views.diagnosis import check_text, host_list

    result = run.check(stuck_after, stacks=stacks)
    if as_json:
        print(json.dumps(result.to_dict(), allow_nan=False))
    elif not hosts:
        print(check_text(result, whole_stacks=stacks))
    elif at_fault := result.hosts_at_fault:
        print(host_list(sorted({split_host(each)[1] or each for each in at_fault})))
    raise typer.Exit(int(bool(result.findings)))
