"""What a process group is called. csrc/hook/group_registry.cpp names them likewise."""

import polars as pl

DEFAULT = "default"
WORLD = "world"  # in a trace that doesn't say which of several groups of all ranks an op ran on
_UNNAMED = "group_"

GIVEN_LABEL = pl.when(~pl.col("group").str.starts_with(_UNNAMED)).then("group")
"""Null for a group that nobody named, whose label says nothing of what it is for."""


def label_of(name: str, description: str | None) -> str:
    """From torch's name of a group, and the description that a user or a DeviceMesh gave it."""
    if name == WORLD:
        return WORLD
    if description == "default_pg" or (name == "0" and not description):
        return DEFAULT
    chosen = description not in (None, "", "undefined") and ":split:" not in (description or "")
    return description if description and chosen else f"{_UNNAMED}{name[:8]}"
