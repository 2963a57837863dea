"""What `commlens doctor` found. docs/reference/commands.md says what each field means."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

SCHEMA = 1


@dataclass(frozen=True)
class Machine:
    commlens: str
    python: str
    platform: str
    compiler: str | None = None
    driver: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    torch: str | None = None
    cuda: str | None = None
    rocm: str | None = None
    nccl: str | None = None
    gpus: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()
    build: str | None = None  # the compiled hook
    error: str | None = None  # why there is none


@dataclass(frozen=True)
class Trial:
    backend: str | None
    name: str
    status: str  # "passed", "failed" or "skipped"
    detail: str
    log: str | None = None  # what the ranks printed, if it failed


@dataclass(frozen=True)
class Checkup:
    schema: int
    passed: bool
    machine: Machine
    checks: tuple[Trial, ...]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
