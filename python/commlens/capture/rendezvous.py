"""Where a process meets the other ranks, and as which of them."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from commlens.backends import backend_of
from commlens.capture import settings


class Rendezvous(NamedTuple):
    """The store at which a job's ranks meet."""

    name: str = ""  # the same on every host
    address: str | None = None  # as this process has it


def of_store(store: Any) -> Rendezvous:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        return _at_port(store.host, store.port)
    if isinstance(store, dist.FileStore):
        return _in_file(store.path)  # type: ignore[attr-defined]
    return Rendezvous()


def expected_world(arguments: Mapping[str, Any]) -> tuple[int, int, Rendezvous] | None:
    """The rank and the size that init_process_group will take, if they can be told beforehand."""
    backend = str(arguments.get("backend")).lower()
    if backend == "fake":  # which meets nobody
        return None
    if backend_of(backend).launcher:
        launched = settings.launcher_place()
        return (*launched[:2], Rendezvous()) if launched and launched[0] < launched[1] else None
    url = urlparse(arguments.get("init_method") or "env://")
    given = {name: os.environ.get(name.upper(), "") for name in ("rank", "world_size")}
    given |= dict(parse_qsl(url.query))
    given |= {name: str(arguments[name]) for name in given if arguments.get(name, -1) != -1}
    rank, size = given["rank"], given["world_size"]
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        return None
    if arguments.get("store") is not None:
        place = of_store(arguments["store"])
    elif url.scheme == "tcp":
        place = _at_port(*url.netloc.rpartition(":")[::2])
    elif url.scheme == "env" and "MASTER_PORT" in os.environ:
        place = _at_port(os.environ.get("MASTER_ADDR", ""), os.environ["MASTER_PORT"])
    else:
        place = _in_file(url.path) if url.scheme == "file" else Rendezvous()
    return int(rank), int(size), place


def _at_port(host: str, port: int | str) -> Rendezvous:
    return Rendezvous(f"port {port}", f"{host}:{port}")


def _in_file(path: str) -> Rendezvous:
    return Rendezvous(f"file {os.path.basename(path)}", path)
