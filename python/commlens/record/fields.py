"""The types of a record's packed values."""

from typing import Annotated, overload

import msgspec

MAX_RANKS = 2**24  # far above any real job, and it bounds what a damaged file can make us allocate

Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Size = Annotated[int, msgspec.Meta(ge=0, le=MAX_RANKS)]


@overload
def text(value: bytes) -> str: ...
@overload
def text(value: bytes | None) -> str | None: ...
def text(value: bytes | None) -> str | None:
    return None if value is None else value.decode(errors="backslashreplace")
