"""`commlens build`, which compiles the hook ahead of a job."""

import os

from commlens.errors import InputError


def build() -> None:
    """Compile the hook for the installed torch now, rather than at the first import."""
    from commlens.capture import loader
    from commlens.capture.build import BuildError

    loader.cancel()
    try:
        print(os.path.realpath(loader.open_extension().__file__ or ""))
    except BuildError as error:
        raise InputError(str(error)) from error
    except ImportError as error:
        cause = "install torch first" if error.name == "torch" else "the hook does not load"
        raise InputError(f"{cause}: {error}") from error
