"""No analysis asks which format or backend it was given: it reads the columns of traits."""

import ast

import pytest

from commlens.backends import BACKENDS
from commlens.readers.sources import READERS
from commlens.record.layout import ORIGINS
from support import cli

NAMES = {*ORIGINS, "trace", "dump", "profiler", *(each.name for each in (*BACKENDS, *READERS))}
READER_CLASSES = {type(reader).__name__ for reader in READERS}
COMPARING = {"startswith", "starts_with", "contains", "is_in", "eq", "ne", "eq_missing", "filter"}


def _is_comparison(node):
    is_call = isinstance(node, ast.Call) and getattr(node.func, "attr", None) in COMPARING
    return is_call or isinstance(node, ast.Compare | ast.MatchValue)


def _asks_for_a_name(node):
    if _is_comparison(node):
        texts = [each.value for each in ast.walk(node) if isinstance(each, ast.Constant)]
        return not NAMES.isdisjoint(texts)
    match node:
        case ast.Constant("origin") | ast.Attribute(attr="origin") | ast.keyword("origin"):
            return True
    return isinstance(node, ast.alias) and node.name in READER_CLASSES


def lines_that_ask(source):
    return sorted({node.lineno for node in ast.walk(ast.parse(source)) if _asks_for_a_name(node)})


@pytest.mark.parametrize(
    "source",
    [
        'pl.col("origin")',
        'calls.filter(backend="gloo")',
        'pl.col("backend").str.starts_with("nccl")',
        'row.backend in ("mpi", "ucc")',
        'steps.source == "profiler"',
        "from commlens.readers.dumps import DumpReader",
    ],
)
def test_such_a_question_is_noticed(source):
    assert lines_that_ask(source) == [1]


def test_no_analysis_asks_for_a_format_or_a_backend():
    package = cli.ROOT / "python/commlens"
    paths = [*package.glob("analysis/**/*.py"), *package.glob("monitor/**/*.py")]
    assert paths
    assert [f"{path}:{line}" for path in paths for line in lines_that_ask(path.read_text())] == []
