"""The Grafana dashboard's queries, against a real Prometheus that scrapes `commlens watch`."""

import contextlib
import json
import re
import string
import subprocess
import urllib.parse

import pytest
from test_watch import needs_prometheus, start_prometheus, started

from support import cli
from support.native import on_this_host
from support.ranks import wait_until
from support.simulator import Job, Slow, simulate, write

DASHBOARD = json.loads((cli.ROOT / "examples/grafana.json").read_text())


def write_stalled(writers, directory):
    """Two ops that don't end have only the host c in common."""
    for rank, host in enumerate(["a@node-0", "b@node-1", "c@node-2", "c@node-2"]):
        place = {"rank": rank, "world_size": 4, "host": host, **on_this_host(alive=True)}
        members = [rank % 2, rank % 2 + 2]
        writers.open(directory, **place).begin(group=f"pair{rank % 2}", members=members, seq=1)


@needs_prometheus
def test_every_panel_has_data_for_a_slow_job_or_a_hung_one(writers, tmp_path):
    for name in ("slow", "hung"):
        (tmp_path / name).mkdir()
    job = Job(pp=2, dp=4, microbatches=2, steps=30, slow=(Slow(5, 0.05, spread=True),))
    write(simulated := simulate(job), writers, tmp_path / "slow")
    write_stalled(writers, tmp_path / "hung")
    with contextlib.ExitStack() as stack:
        instances = {}
        for name in ("slow", "hung"):
            command = cli.COMMLENS, "watch", tmp_path / name, "--listen=0", "--stuck-after=1"
            watch = started(stack, *command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
            instances[name] = urllib.parse.urlparse(watch.stderr.readline().split()[-1]).netloc
        query = start_prometheus(stack, tmp_path, *instances.values())
        wait_until(lambda: query("commlens_best_step_seconds") and query("commlens_host_at_fault"))

        def series_of(text, name):
            chosen = {"job": "train", "instance": instances[name], "directory": ""}
            series = query(string.Template(text).substitute(chosen))
            assert series is not None, f"Prometheus refuses {text}"
            return series

        for variable in DASHBOARD["templating"]["list"][1:]:
            assert series_of(re.match(r"label_values\((.*), \w+\)", variable["query"])[1], "slow")
        shown = {}
        for panel in DASHBOARD["panels"]:
            for target in panel["targets"]:
                by_job = {name: series_of(target["expr"], name) for name in instances}
                assert any(by_job.values()), panel["title"]
                for name, series in by_job.items():
                    shown.setdefault((panel["title"], name), {}).update(
                        (legend_of(target, each), float(each["value"][1])) for each in series
                    )
    assert sum(shown["Step budget", "slow"].values()) == pytest.approx(simulated.step_s, rel=0.02)
    assert {"dp communication", "dp waiting"} < set(shown["Exposed communication by group", "slow"])
    assert "dp all_reduce" in shown["Bus bandwidth by group", "slow"]
    assert shown["Hosts at fault", "hung"] == {"c node-2": 1}
    assert (shown["State", "slow"], shown["State", "hung"][""] > 1) == ({"": 0}, True)


def legend_of(target, series):
    labels = series["metric"]
    return re.sub(r"\{\{(\w+)\}\}", lambda found: labels.get(found[1], ""), target["legendFormat"])
