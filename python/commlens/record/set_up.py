"""A process's calls of init_process_group, new_group and destroy_process_group."""

import functools
import itertools
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from commlens.record import layout
from commlens.record.definitions import DamagedError, Definitions
from commlens.record.header import parse_header
from commlens.record.image import markers_of
from commlens.record.layout import Image, MarkerKind
from commlens.record.stacks import Stack

INIT, NEW_GROUP, DESTROY = "init_process_group", "new_group", "destroy_process_group"


class SetUpCall(NamedTuple):
    """One call that makes or destroys a process group, with its site and outcome."""

    op: str
    address: str | None
    world_size: int
    member_runs: tuple[range, ...]
    site: str | None
    stack: Stack | None
    thread: str | None
    place: int  # among the groups that all ranks must make in the same order, or 0
    status: str
    start_ns: int
    end_ns: int | None
    error: str | None

    @property
    def members(self) -> list[int]:
        return list(itertools.islice(itertools.chain(*self.member_runs), self.world_size))


class SetUp(NamedTuple):
    """A summary of a process's set-up calls, since a rank of a large job makes thousands."""

    last: SetUpCall | None = None
    packed_groups: bytes = b""  # one object for all ranks that made the same

    @property
    def groups(self) -> dict[int, int]:
        """By place, a hash of the members."""
        return dict(struct.iter_unpack("<qq", self.packed_groups))


def summarise_set_up(markers: NDArray[Any], definitions: Definitions) -> SetUp:
    """Takes cells of `layout.SET_UP`, oldest first."""
    if not len(markers):
        return SetUp()
    counted = markers[markers["place"] != 0]
    groups = np.column_stack([counted["place"], counted["members"]]).tobytes()
    return SetUp(_call(markers[-1], definitions), _shared(groups))


def find_new_group(image: Image, place: int) -> SetUpCall | None:
    header = parse_header(image[: layout.HEADER_BYTES].tobytes())
    markers = markers_of(image, MarkerKind.SET_UP).view(layout.SET_UP)[:, 0]
    definitions = Definitions(image, header)
    return next((_call(marker, definitions) for marker in markers[markers["place"] == place]), None)


@functools.lru_cache(maxsize=64)
def _shared(groups: bytes) -> bytes:
    return groups


def _call(marker: Any, definitions: Definitions) -> SetUpCall | None:
    call, caller, error = marker["uses"].tolist()
    try:
        status = layout.STATUSES[layout.STATUS.of(marker["stamp"])]
        return SetUpCall(
            *definitions.set_up(call),
            *definitions.caller(caller)[:3],
            place=int(marker["place"]),
            status=status,
            start_ns=int(marker["start_ns"]),
            end_ns=None if status == "pending" else int(marker["end_ns"]),
            error=definitions.text(error) if status == "failed" else None,
        )
    except (DamagedError, IndexError):
        return None
