"""The examples, started as their docstrings say."""

import pytest

import commlens
from support import cli

pytestmark = pytest.mark.usefixtures("hook_built")


def torchrun(size, name, *arguments):
    return [*cli.TORCHRUN, "--nproc-per-node", size, cli.ROOT / f"examples/{name}.py", *arguments]


@pytest.mark.parametrize(("name", "size", "slow"), [("ddp_transformer", 4, 2), ("pipeline", 3, 1)])
def test_the_slow_rank_is_found(tmp_path, name, size, slow):
    cli.commlens_cli("run", "-o", tmp_path, "--", *torchrun(size, name))
    report = commlens.load(tmp_path).report()
    assert (report.stragglers[0].rank, report.warnings) == (slow, ())


def test_fsdp_with_tensor_parallelism(tmp_path):
    cli.run(*torchrun(4, "fsdp_tensor_parallel", tmp_path))
    report = commlens.load(tmp_path).report("region")
    assert (report.ranks, report.steps.count, report.warnings) == ((0, 1, 2, 3), 3, ())
    assert {(row.op, row.group) for row in report.ops} == {
        ("all_gather", "mesh_dp"),
        ("reduce_scatter", "mesh_dp"),
        ("all_reduce", "mesh_tp"),
    }
    assert {row.key for row in report.breakdown} == {"forward", "backward"}


def test_an_unchanged_accelerate_script(tmp_path):
    script = cli.ROOT / "examples/accelerate_script.py"
    assert "import commlens" not in script.read_text()
    cli.commlens_cli("run", "-o", tmp_path, "--", *torchrun(2, script.stem))
    report = commlens.load(tmp_path).report()
    assert (report.ranks, report.warnings, report.steps.source) == ((0, 1), (), "optimizer")
    [gradients] = [row for row in report.ops if row.op == "all_reduce"]
    assert (gradients.count, gradients.bytes) == (20, 4 * (65 * 256 + 257))
