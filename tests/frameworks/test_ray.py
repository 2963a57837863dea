"""Real Ray, which each test starts in network and pid namespaces that have only loopback."""

import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

import commlens
from commlens.views.terminal import report_text
from support import cli

JOBS = Path(__file__).with_name("jobs")
pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.usefixtures("hook_built"),
    pytest.mark.skipif(not find_spec("ray"), reason="the extra `test-frameworks` is not installed"),
    pytest.mark.skipif(
        os.geteuid() != 0 or not shutil.which("ip"), reason="namespaces need root and iproute2"
    ),
]


def isolated(script, *arguments, status=0):
    """All that Ray leaves running ends with the namespace."""
    namespaces = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    with tempfile.TemporaryDirectory() as scratch:  # short enough for the paths of its sockets
        env = {"RAY_USAGE_STATS_ENABLED": 0, "RAY_TMPDIR": scratch, "RAY_DEDUP_LOGS": 0}
        env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        command = "sh", "-ec", f"ip link set lo up; {script}; exit", "sh", *arguments
        return cli.run(*namespaces, *command, env=env, status=status)


def test_actors_in_three_worlds_are_one_job_that_ends_well(tmp_path):
    done = isolated('commlens run -o "$1" -- python "$2"', tmp_path, JOBS / "ray_actors.py")
    iterations = [json.loads(each) for each in re.findall(r"(?m)^times (.*)", done.stdout)]
    run = commlens.load(tmp_path)
    report = run.report()
    assert run.check().findings == () and report.warnings == (), report_text(report)
    assert [each.ended_by for each in report.attempts] == ["finished"]
    means_s = {name: sum(each[name] for each in iterations[1:]) / 7 for name in iterations[0]}
    turns_s = {each.name: each.turn_s for each in report.worlds}
    assert turns_s == pytest.approx(means_s, rel=0.1), report_text(report)
    assert not report.stragglers and report.worlds[0].name == "Learner"


def test_run_ends_a_job_whose_driver_forgot_an_actor(tmp_path):
    script = 'commlens run -o "$1" --stuck-after 3 --on-hang kill --grace 3 -- python "$2" --hang'
    done = isolated(script, tmp_path, JOBS / "ray_actors.py", status=75)
    assert "At fault:    Sampler rank 1, pid " in done.stderr
    assert "That Ray actor has no task" in done.stderr
    [finding] = commlens.load(tmp_path).check().findings
    assert (finding.kind, finding.world, finding.ranks) == ("missing", "weights", (2,))


def test_ray_train_on_a_running_cluster_records_through_its_runtime_env(tmp_path):
    idle = shlex.quote("import ray, time; ray.init('127.0.0.1:6390'); time.sleep(2)")
    script = (
        "ray start --head --port 6390 --node-ip-address 127.0.0.1 --num-cpus 3 "
        "--object-store-memory 100000000 --include-dashboard false --disable-usage-stats; "
        f'commlens run -o "$2" -- python -c {idle}; python "$1" 127.0.0.1:6390 "$2" "$3"; sleep 1'
    )
    done = isolated(script, JOBS / "ray_trainer.py", tmp_path / "out", tmp_path / "results")
    assert '{"worker_process_setup_hook": "commlens.enable"' in done.stderr
    report = commlens.load(tmp_path / "out").report()
    assert (report.findings, report.warnings) == ((), ()), report_text(report)
    assert (report.slowdowns[0].ranks, report.slowdowns[0].causes[0].function) == ((1,), "crop")
