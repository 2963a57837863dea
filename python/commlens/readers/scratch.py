"""A private folder for unpacked files, which goes away however this process ends."""

import os
import subprocess
import tempfile
import weakref
from pathlib import Path

# `read` returns on our word, or when our end of the pipe closes, which a SIGKILL does too.
_REMOVER = 'read word; exec rm -rf -- "$0"'


class ScratchFolder:
    """A folder under TMPDIR that lasts as long as this object."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="commlens-"))
        try:
            remover = subprocess.Popen(
                ["/bin/sh", "-c", _REMOVER, self.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PATH": os.defpath},
                start_new_session=True,  # out of the reach of Ctrl-C
            )
        except OSError:
            self.path.rmdir()
            raise
        self.remove = weakref.finalize(self, _remove, remover, os.getpid())

    def __reduce__(self) -> tuple[type[object], tuple[()]]:
        """A copy in another process has no say over the folder."""
        return object, ()


def _remove(remover: "subprocess.Popen[bytes]", owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # and not a fork of it
        remover.communicate(b"\n")
