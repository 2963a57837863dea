"""How the verdict on the whole job gets from the monitor of `commlens run` to a rank that logs it.

It passes through a file in memory that `run` holds open, so no file system can hold the rank up.
"""

import contextlib
import json
import os
import re
import zlib
from collections.abc import Iterator

VARIABLE = "COMMLENS_VERDICT_BOARD"
_NAME = "commlens-verdict"
_REQUEST = b"?"  # the first byte, once a rank has asked. The verdict follows it.
_MOST_BYTES = 4096  # a verdict is a few figures


def make_board(run_id: str) -> str:
    """Returns a path that leads to it while this process lives, or an empty one."""
    with contextlib.suppress(OSError):
        return f"/proc/{os.getpid()}/fd/{os.memfd_create(f'{_NAME}-{run_id}')}"
    return ""


class VerdictBoard:
    """One end of the board of a `commlens run`. Where that can't be reached, it stays blank."""

    def __init__(self, path: str, run_ids: str) -> None:
        self._path = path
        self._target = f"/memfd:{_NAME}-{run_ids.partition('-')[0]} (deleted)"

    def request(self) -> None:
        """Has the monitor analyse the job from now on, and erases an earlier attempt's verdict."""
        self._write(b"\n")

    def is_requested(self) -> bool:
        return self._read().startswith(_REQUEST)

    def post(self, verdict: dict[str, float]) -> None:
        text = json.dumps(verdict).encode()
        self._write(b"%d %s\n" % (zlib.crc32(text), text))

    def verdict(self) -> dict[str, float]:
        """Empty if there is none yet, or if it is just being replaced."""
        found = re.match(rb".(\d+) (.+)\n", self._read())
        return json.loads(found[2]) if found and int(found[1]) == zlib.crc32(found[2]) else {}

    def _write(self, line: bytes) -> None:
        with contextlib.suppress(OSError), self._opened() as descriptor:
            os.pwrite(descriptor, _REQUEST + line, 0)

    def _read(self) -> bytes:
        with contextlib.suppress(OSError), self._opened() as descriptor:
            return os.pread(descriptor, _MOST_BYTES, 0)
        return b""

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        # On another host, or in another container, the same path is some other process's file.
        if os.readlink(self._path) != self._target:
            raise FileNotFoundError(self._path)
        descriptor = os.open(self._path, os.O_RDWR)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
