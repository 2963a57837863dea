"""torch's own distributed tests, from its wheel, pass under commlens as they do without."""

import json
import sys

import commlens
from commlens.analysis.hangs.findings import SILENT_FIELDS
from commlens.readers.records.reader import open_records
from commlens.readers.records.worlds import split_jobs
from commlens.views.diagnosis import check_text
from support import cli

RUNNER = [sys.executable, cli.ROOT / "tests/support/torch_suite.py"]


def test_what_passes_without_us_passes_with_us(hook_built, tmp_path):
    def passing(*command, **options):
        done = cli.run(*command, timeout=1800, cwd=tmp_path, **options)
        return json.loads(done.stdout.splitlines()[-1])

    stock = passing(*RUNNER)
    assert len(stock) >= 80
    assert "test_all_reduce_sum" in stock  # which counts profiler rows by the end of their name
    recording = [cli.COMMLENS, "run", "-o", tmp_path / "records", "--", *RUNNER]
    assert passing(*recording, *stock) == stock
    assert len(list((tmp_path / "records").glob("*.commlens"))) >= 2 * len(stock)
    assert commlens.load(tmp_path / "records").report().world_size == 2
    for job in split_jobs(open_records(list((tmp_path / "records").glob("*.commlens")), [])):
        check = commlens.load(*(file.path for file in job.files)).check()
        sure = {each.field for each in check.findings if not each.suspected}
        assert not sure & {*SILENT_FIELDS, "module"}, check_text(check)
