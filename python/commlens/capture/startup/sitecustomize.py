"""Python imports this at start-up under `commlens run`, which puts its folder on PYTHONPATH.

Any Python that the command starts gets here, however old, so this file keeps to plain syntax.
"""

import os
import sys


def _run_users_sitecustomize():
    # type: () -> None
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", None) not in (__name__, None):
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


def _import_commlens(package):
    # type: (str) -> None
    import importlib.util

    if importlib.util.find_spec("commlens") is None:
        # The job has an environment of its own. Lend it this package, and nothing beside it.
        init = os.path.join(package, "__init__.py")
        spec = importlib.util.spec_from_file_location("commlens", init)
        assert spec is not None and spec.loader is not None
        sys.modules["commlens"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["commlens"])
    else:
        importlib.import_module("commlens")


def _start():
    # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    try:
        _run_users_sitecustomize()
    finally:
        if sys.version_info[:2] >= (3, 10):
            _import_commlens(os.path.dirname(os.path.dirname(here)))


_start()
