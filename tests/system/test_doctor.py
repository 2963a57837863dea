import json
import sys

import torch

from support import cli


def test_it_tries_each_backend_that_is_there(hook_built):
    checkup = json.loads(cli.commlens_cli("doctor", "--json").stdout)
    assert checkup["passed"] and checkup["machine"]["torch"] == torch.__version__
    on_gloo = {each["name"]: each for each in checkup["checks"] if each["backend"] == "gloo"}
    assert list(on_gloo) == ["ops", "times", "profiler", "late rank", "stuck rank"]
    assert {each["status"] for each in on_gloo.values()} == {"passed"}
    assert on_gloo["stuck rank"]["detail"].endswith("names rank 1, and where it is")


def test_it_fails_where_nothing_gets_recorded(hook_built, tmp_path):
    cli.write_script(
        tmp_path / "sitecustomize.py",
        """
        import sys
        if "gloo" in sys.orig_argv[-2:-1]:
            import commlens
            commlens.disable()
        """,
    )
    done = cli.commlens_cli("doctor", env={"PYTHONPATH": tmp_path}, status=1)
    assert " failed. " in done.stdout.splitlines()[0]
    assert "these were timed: none" in done.stdout or "did not finish" in done.stdout


def test_it_says_why_the_hook_cannot_be_built(tmp_path):
    env = {"COMMLENS_CACHE_DIR": tmp_path, "CXX": "no-such-compiler"}
    done = cli.commlens_cli("doctor", env=env, status=1)
    assert "no C++ compiler was found" in done.stdout and "Traceback" not in done.stderr


def test_a_backend_that_is_asked_for_must_be_there(hook_built):
    done = cli.commlens_cli("doctor", "--backend", "ucc", status=1)
    assert "this torch was built without it" in done.stdout


def test_a_newer_torch_gets_one_warning(hook_built):
    source = """
        import commlens.capture.loader as loader
        loader.cancel()
        import torch
        from commlens.capture import adapters
        module = loader.open_extension()
        torch.__version__ = "3.1.0a0+git1234"
        adapters.attach(module)
    """
    warnings = [cli.python(source, env={"RANK": n, "WORLD_SIZE": 2}).stderr for n in (0, 1)]
    assert [text.count("is newer than any") for text in warnings] == [1, 0]
    assert "newer" not in cli.run(sys.executable, "-c", "import torch, commlens").stderr
