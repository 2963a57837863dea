"""Reads the output of `ncclras`, which asks a running job for the state of its communicators.

It is read along with a job's logs, so that one diagnosis has both.
"""

import re

_SIGNS = re.compile(rb'"communicators_count"|Communicators\.\.\.|Job summary\W+={11}')


def is_ras_output(start: bytes) -> bool:
    """Takes the first bytes of a file."""
    return bool(_SIGNS.search(start))
