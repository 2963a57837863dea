"""What a process group is called in results, whichever input it was read from.

A record already holds its labels, which csrc/hook/group_registry.cpp makes by the same rule.
"""

import polars as pl

DEFAULT = "default"
WORLD = "world"  # in a trace that doesn't say which of several groups of all ranks an op ran on
DEFAULT_DESCRIPTION = "default_pg"  # torch's, for the group that init_process_group makes
_UNNAMED = "group_"
# torch puts these into the descriptions that it makes up in split_group and shrink_group.
_DERIVED = (":split:", ":shrunk")
_NAME_CHARACTERS = 8  # a name may be a long hash, whose start tells groups apart

GIVEN_LABEL = pl.when(~pl.col("group").str.starts_with(_UNNAMED)).then("group")
"""Null for a group that nobody named, whose label says nothing of what it is for."""


def label_of(name: str, description: str | None) -> str:
    """Makes a label of torch's name of a group, and the description that a user or a mesh gave it.

    Old versions of torch give no description, and there the default group is known by its name.
    """
    if name == WORLD:
        return WORLD
    if description == DEFAULT_DESCRIPTION or (name == "0" and not description):
        return DEFAULT
    if not description or description == "undefined" or any(p in description for p in _DERIVED):
        return f"{_UNNAMED}{name[:_NAME_CHARACTERS]}"
    return description
