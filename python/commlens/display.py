"""Lets a result show itself in a notebook, though the views that draw it stand above it."""

import functools


@functools.singledispatch
def text_of(result: object) -> str:
    """`commlens.views.notebook` registers each kind of result here, and with `html_of`."""
    return object.__repr__(result)


@functools.singledispatch
def html_of(result: object) -> str | None:
    return None


class Displayed:
    """A result that prints as its command does, and that a notebook shows as HTML."""

    def __repr__(self) -> str:
        return text_of(self)

    def _repr_html_(self) -> str | None:
        return html_of(self)
