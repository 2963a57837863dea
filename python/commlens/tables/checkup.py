"""What `commlens doctor` found. docs/reference/commands.md says what each field means."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

SCHEMA = 1  # the version of the JSON, for the programs that read it


@dataclass(frozen=True)
class Machine:
    """The versions, devices and settings that a bug report needs."""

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
    """The outcome of one check on one backend."""

    backend: str | None
    name: str
    status: str  # "passed", "failed" or "skipped"
    detail: str
    log: str | None = None  # what the ranks printed, if it failed


@dataclass(frozen=True)
class Checkup:
    """The whole result of `commlens doctor`."""

    schema: int
    passed: bool
    machine: Machine
    checks: tuple[Trial, ...]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
