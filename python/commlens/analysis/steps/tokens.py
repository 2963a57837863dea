"""Cuts a server's requests into tokens, where requests of one length make the only clear period."""

import numpy as np

from commlens.analysis.arrays import Integers, mode
from commlens.analysis.steps.rank_ops import RankOps

_LEAST_REQUESTS = 3


def token_ends(ops: RankOps, lasts: Integers) -> Integers:
    """The ops that end a token, or else `lasts`, which end the rounds that were found.

    A prefill runs each layer's op once at a larger size, and so shows how many a token has.
    """
    if not ops.trains.any():
        return lasts
    rows = np.flatnonzero(ops.kind == mode(ops.kind[ops.trains]))
    is_large = ops.bytes[rows] > mode(ops.bytes[rows])
    edges = np.flatnonzero(np.diff(is_large, prepend=False, append=False)).reshape(-1, 2)
    if len(edges) < _LEAST_REQUESTS:
        return lasts
    layers = mode(np.diff(edges).ravel())
    is_regular = (np.diff(edges[:, 0]) % layers == 0).all()
    if not is_regular or np.median(np.diff(rows.searchsorted(lasts))) < 2 * layers:
        return lasts
    ends = np.arange((edges[0, 0] - 1) % layers, len(rows), layers)
    # Other ops may follow the last layer's, as that for the logits does.
    trailing = mode(np.diff(rows)[ends[ends < len(rows) - 1]]) - 1
    return np.unique((rows[ends] + trailing).clip(max=len(ops.kind) - 1))
