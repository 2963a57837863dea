"""How the commands that analyse a run load it."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from commlens.run import Run


def load(
    *paths: Path,
    attempt: int | None,
    scheduler: str | None = None,
    window: int | None = None,
    newest: int | None = None,
    world: str | None = None,
) -> Run:
    from commlens.run import open_run

    return open_run(
        paths,
        attempt,
        scheduler,
        window,
        lazy=True,
        newest=newest,
        in_own_command=True,
        world=world,
    )
